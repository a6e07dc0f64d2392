"""Every option, declared once for the Python API, the command line and study files."""
