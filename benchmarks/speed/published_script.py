"""A plain transformers script that decodes one line, for the start-up time in published.py.

    python benchmarks/speed/published_script.py MODEL OPTIONS < source

OPTIONS are those of `generate`, in JSON. The output's number of tokens follows on a second line.
"""

import json
import sys

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
(tokens,) = model.generate(**tokenizer(input(), return_tensors="pt"), **json.loads(sys.argv[2]))
print(" ".join(tokenizer.decode(tokens, skip_special_tokens=True).split()), flush=True)
print(len(tokens) - 1)  # without the start token
