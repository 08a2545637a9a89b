from training_rig import adam_checkpoint, corpus, ivon_checkpoint, logs  # noqa: F401
