"""A tiny random BERT over letters, which the real libraries load."""

from contextlib import contextmanager

import torch


def save_bert(folder):
    from transformers import BertConfig, BertModel, BertTokenizerFast

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained(folder, model_max_length=48).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 12, "num_hidden_layers": 2}
    BertModel(BertConfig(len(words), initializer_range=0.2, **sizes)).save_pretrained(folder)
    return str(folder)


@contextmanager
def batch_sizes():
    """The number of texts in each batch that any BERT or XLM-R reads within the block."""
    sizes = []

    def note(module, _inputs, output):
        if type(module).__name__ in ("BertEmbeddings", "XLMRobertaEmbeddings"):
            sizes.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield sizes
