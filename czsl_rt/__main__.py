from czsl_rt.cli import main

if __name__ == "__main__":
    main()
