class Failure(Exception):
    """Ends the run. Its message names the cause and the remedy, and is shown without a traceback."""
