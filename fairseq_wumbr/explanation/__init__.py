"""Why an output won and which of its words to doubt, for a terminal and for a browser."""
