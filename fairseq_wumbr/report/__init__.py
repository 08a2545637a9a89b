"""`wumbr report`: experiment.json → scores → tables and figures → Markdown, LaTeX and HTML."""
