from quora_han.cli.main import main

if __name__ == "__main__":
    main()
