"""The command line: parse arguments, call the API, display progress and tables."""
