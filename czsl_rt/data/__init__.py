"""Vocabularies, data sets, images and the model folder."""
