"""How alike two translations are: strings in, matrix out."""
