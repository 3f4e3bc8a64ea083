"""`python -m quora_han`, which is the same as the `quora-han` command."""

from quora_han.cli.main import main

if __name__ == "__main__":
    main()
