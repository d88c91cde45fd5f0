"""A mixer in the place of another library's attention."""
