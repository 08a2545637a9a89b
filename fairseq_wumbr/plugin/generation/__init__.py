"""MBR decoding with fairseq's models. Start at `generator.py`, which has the method.

- The generator's parts: `search_plan.py`, `engines.py`, `stock_engine.py`, `model_features.py`,
  `detokenizer.py` and `task_interface.py`. `build.py` puts them together from the `flags.py`, once
  the files have passed `checkpoints.py`.
- `fairseq-generate` and `fairseq-interactive`: `command_line.py`, `task.py`, `batches.py` and
  `recording.py`.
- Python: `hub.py` for fairseq's hub interface, and `translator.py`, which is helped by
  `model_folder.py` and `raw_text.py`.
- A model from `wumbr import` gets its tokenizer, tags and settings from `imported_task.py`.
"""
