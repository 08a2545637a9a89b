import shutil

import pytest
import torch
from decoding_rig import generate
from fairseq.data import Dictionary
from training_rig import IVON, WORDS, edited, train

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.slim import plain_checkpoint, slim_checkpoint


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
    # This one has no checksums, but the folder that it was trained on is still there.
    check_dictionaries(adam_checkpoint, "bin", right, dictionary(map(str.upper, WORDS)))
    with pytest.raises(WumbrError, match=r"target dictionary in another order .that of \S+txt"):
        check_dictionaries(adam_checkpoint, "bin", right, wrong)


def with_words(corpus, folder, words):
    shutil.copytree(corpus, folder)
    for side in ("src", "tgt"):
        (folder / f"dict.{side}.txt").write_text("".join(f"{word} 1\n" for word in words))
    return folder


def test_resuming_and_fine_tuning_refuse_them(corpus, ivon_checkpoint, adam_checkpoint, tmp_path):
    data = with_words(corpus, tmp_path / "data", WORDS[::-1])
    for start in (
        f"--restore-file {ivon_checkpoint} --allow-model-changes",
        f"--restore-file {ivon_checkpoint} --reset-optimizer",
        f"--finetune-from-model {adam_checkpoint}",
    ):
        with pytest.raises(SystemExit, match=r"last\.pt: it was trained with a source dictionary"):
            train(data, tmp_path, f"{IVON} {start} --max-update 21")
    insisting = f"{IVON} --finetune-from-model {ivon_checkpoint} --allow-model-changes"
    assert train(data, tmp_path, f"{insisting} --max-update 1").exists()


@pytest.mark.parametrize("kind", ["checkpoint", "slim", "plain", "earlier", "earlier, stripped"])
def test_a_trimmed_vocabulary_decodes_as_in_stock_fairseq(corpus, ivon_checkpoint, tmp_path, kind):
    def trim(state):
        if kind in ("slim", "plain"):
            slim = slim_checkpoint(state, load_posterior(ivon_checkpoint))
            exported = slim if kind == "slim" else plain_checkpoint(state, state["model"])
            state.clear()
            state.update(exported)
        if kind.startswith("earlier"):  # releases, which stored no sizes
            for side in ("source", "target"):
                del state["wumbr_dictionaries"][f"{side}_size"]
        if kind.endswith("stripped"):
            del state["last_optimizer_state"]
        for name in ("encoder.embed_tokens", "decoder.embed_tokens", "decoder.output_projection"):
            state["model"][f"{name}.weight"] = state["model"][f"{name}.weight"][:-3].clone()

    data = with_words(corpus, tmp_path / "data", WORDS[:-3])
    path, pool = edited(ivon_checkpoint, data / "model.pt", trim), tmp_path / "pool"
    ours = "--mbr-aggregation seq --mbr-utility none"
    assert generate(data, path, ours, pool).outputs == generate(data, path, "", pool).outputs
    with pytest.raises(WumbrError, match=r"model\.pt.*only as a mean .--posterior-samples 0"):
        generate(data, path, f"{ours} --posterior-samples 2", pool)
