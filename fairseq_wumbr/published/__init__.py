"""Models that were published for transformers, and the folder that `wumbr import` makes of one.

- Reading the published files: `repository.py` fetches them, `architecture.py` and `weights.py` turn
  the network into fairseq's, `vocabulary.py` reads the tokenizer, and `generation_config.py` the
  settings of the search.
- Using the folder: `imported_model.py` is its file of settings, and `tokenizer.py` turns text into
  its symbols and back.

None of this needs transformers or fairseq. `plugin/importing.py` writes the folder.
"""
