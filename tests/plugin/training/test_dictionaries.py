import shutil

import pytest
import torch
from fairseq.data import Dictionary
from training_rig import IVON, WORDS, train

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.slim import slim_checkpoint


def dictionary(words):
    result = Dictionary()
    for word in words:
        result.add_symbol(word, n=7)
    return result


def test_decoding_refuses_the_right_symbols_in_another_order(
    ivon_checkpoint, adam_checkpoint, tmp_path
):
    slim = slim_checkpoint(read_checkpoint(ivon_checkpoint), load_posterior(ivon_checkpoint))
    torch.save(slim, tmp_path / "slim.pt")
    right, wrong = dictionary(WORDS), dictionary(WORDS[::-1])
    for path in (ivon_checkpoint, tmp_path / "slim.pt"):
        check_dictionaries(path, "bin", right, right)
        with pytest.raises(WumbrError, match=f"{path.name} was trained with a target dictionary"):
            check_dictionaries(path, "bin", right, wrong)
    check_dictionaries(adam_checkpoint, "bin", right, wrong)  # it has no checksums to tell by


def test_resuming_refuses_them_and_fine_tuning_warns(corpus, ivon_checkpoint, tmp_path, logs):
    data = shutil.copytree(corpus, tmp_path / "data")
    for side in ("src", "tgt"):
        (data / f"dict.{side}.txt").write_text("".join(f"{word} 1\n" for word in WORDS[::-1]))
    with pytest.raises(SystemExit, match="other symbols than this run's source dictionary"):
        train(data, tmp_path, f"{IVON} --restore-file {ivon_checkpoint} --max-update 21")
    logs.clear()
    train(data, tmp_path, f"{IVON} --finetune-from-model {ivon_checkpoint} --max-update 1")
    assert "other symbols than this run's source dictionary" in logs.text
    assert "the Hessian starts again" in logs.text
