"""The user's files: a library reads each, and then its size, unit and frame are checked."""
