"""Every sequence-to-sequence architecture of stock fairseq, tiny and with random weights."""

import copy
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from decoding_rig import search_of, token_lists
from fairseq.data.legacy.masked_lm_dictionary import MaskedLMDictionary
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_NAME_REGISTRY, ARCH_MODEL_REGISTRY
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Seq2SeqConfig
from fairseq.tasks import FairseqTask
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from omegaconf import OmegaConf
from training_rig import edited

from fairseq_wumbr.decoding.fast_engine import FastEngine, Group, best_ops
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.plugin.generation.engines import describe, obstacle, own_weights
from fairseq_wumbr.plugin.generation.model_features import ModelFeatures
from fairseq_wumbr.plugin.generation.stock_engine import StockEngine
from fairseq_wumbr.plugin.generation.task_interface import batch_of

# By the name of the model, which stands for all its architectures.
LEFT_OUT = {
    "it has no encoder that reads a source": (
        "dummy_model fconv_lm hf_gpt2 lightconv_lm lstm_lm model_parallel_transformer_lm"
        " transformer_lm transformer_ulm"
    ),
    "it has no decoder": (
        "camembert gottbert hubert hubert_ctc masked_lm model_parallel_roberta roberta wav2vec"
        " wav2vec2 wav2vec_ctc xlmr xmod"
    ),
    "its search is not autoregressive": (
        "cmlm_transformer insertion_transformer iterative_nonautoregressive_transformer"
        " levenshtein_transformer nacrf_transformer nonautoregressive_transformer"
    ),
    "it writes spectrograms, not tokens": (
        "fastspeech2 s2spect_transformer tacotron_2 tts_transformer"
    ),
    "it cannot be built without Megatron or fairscale, and several GPUs": (
        "model_parallel_transformer pipeline_parallel_transformer"
    ),
}
ARCHITECTURES = sorted(
    name
    for name, model in ARCH_MODEL_REGISTRY.items()
    if model.__module__.startswith("fairseq.")
    and ARCH_MODEL_NAME_REGISTRY[name] not in " ".join(LEFT_OUT.values()).split()
)

BEAM, LONGEST, FEATURES = 3, 5, 8
GENERATION = {**vars(GenerationConfig()), "beam": BEAM, "max_len_b": LONGEST}
SIDE = {"embed_dim": 16, "ffn_embed_dim": 16, "attention_heads": 2, "layers": 2}
TINY = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDE.items()}
TINY |= {"decoder_out_embed_dim": 16, "max_source_positions": 400, "max_target_positions": 32}
CONVOLUTIONS = {"encoder_layers": "[(16, 3)] * 2", "decoder_layers": "[(16, 3)] * 2"}
SPEECH = {"input_feat_per_channel": FEATURES, "input_channels": 1, "conv_channels": 16}
CONFORMER = SPEECH | {"depthwise_conv_kernel_size": 3, "fp16": False}
UNITS = {"n_frames_per_step": 1, "target_speaker_embed": False, "config_yaml": "config.yaml"}
# What a model needs beside `TINY`.
SETTINGS = {
    "convtransformer": SPEECH | {"conv_out_channels": 4},
    "fconv": CONVOLUTIONS,
    "fconv_self_att": CONVOLUTIONS,
    "lightconv": {"encoder_conv_type": "dynamic", "decoder_conv_type": "dynamic"}
    | {"encoder_kernel_size_list": [3, 7], "decoder_kernel_size_list": [3, 7]}
    | {"weight_softmax": True},
    "lstm": {"encoder_hidden_size": 16, "decoder_hidden_size": 16, "criterion": "cross_entropy"},
    "roberta_enc_dec": {"max_positions": 32},
    "s2t_berard": SPEECH
    | dict.fromkeys(("decoder_hidden_dim", "attention_dim", "output_layer_dim"), 16)
    | {"input_layers": "[8]", "conv_layers": "[(2, 3, 2)]", "lstm_size": 8},
    "s2t_conformer": CONFORMER,
    "s2t_transformer": SPEECH,
    "s2ut_conformer": CONFORMER | UNITS,
    "s2ut_transformer": SPEECH | UNITS,
    "transformer_align": {"alignment_layer": 1},
    "xm_transformer": {"adaptor_n_layers": 1, "adaptor_proj": True, "w2v_path": None},
}


class Task(MultilingualTranslationTask):
    """Has what any model asks its task for. The multilingual one insists on this class."""

    source_dictionary = target_dictionary = MaskedLMDictionary()
    for number in range(20):
        source_dictionary.add_symbol(f"w{number}")

    def __init__(self):
        self.dicts = dict.fromkeys("ab", self.source_dictionary)
        self.langs, self.model_lang_pairs = ["a", "b"], ["a-b"]
        self.args, self.multitask_tasks = Namespace(target_is_code=True), {}

    def build_generator(self, models, flags):
        return FairseqTask.build_generator(self, models, flags)


@pytest.fixture(scope="module")
def files(tmp_path_factory, adam_checkpoint):
    """Settings that name the files which some models read while they are built."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "config.yaml").write_text(f"input_feat_per_channel: {FEATURES}\n")
    xlm = edited(adam_checkpoint, folder / "xlm.pt", lambda state: state["model"].clear())
    return {"data": str(folder), "pretrained_xlm_checkpoint": str(xlm)}


def wav2vec_settings():
    """Of the pretrained encoder inside a model."""
    sizes = {f"encoder_{name}": size for name, size in SIDE.items()}
    model = Wav2Vec2Config(
        "wav2vec2", conv_feature_layers="[(8, 4, 2)]", conv_pos=4, conv_pos_groups=2, **sizes
    )
    return OmegaConf.create({"model": model, "task": AudioPretrainingConfig("audio_pretraining")})


def build(architecture, files):
    kind, name = ARCH_MODEL_REGISTRY[architecture], ARCH_MODEL_NAME_REGISTRY[architecture]
    if name == "wav2vec_seq2seq":
        sizes = {f"decoder_{name}": size for name, size in SIDE.items()}
        config = Wav2Vec2Seq2SeqConfig(autoregressive=True, normalize=False, data="", **sizes)
        args = OmegaConf.create(OmegaConf.to_container(OmegaConf.structured(config)))
        args.encoder_embed_dim = 16
        args.w2v_args = wav2vec_settings()
    else:
        args = Namespace(**{**TINY, **files, **SETTINGS.get(name, {})})
        if name == "xm_transformer":
            args.w2v_args = wav2vec_settings()
        ARCH_CONFIG_REGISTRY[architecture](args)
    torch.manual_seed(0)
    model = kind.build_model(args, Task())
    # A new model's weights are so small that it hardly notices its source.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.prepare_for_inference_(Namespace(generation=Namespace(**GENERATION)))
    return model


def sample_for(architecture):
    """Four sources of unlike lengths, longest first, as a task would collate them."""
    name, pad = ARCH_MODEL_NAME_REGISTRY[architecture], Task.source_dictionary.pad()
    lengths = torch.tensor([29, 18, 13, 9])
    padding = torch.arange(29) >= lengths[:, None]
    waves = torch.randn(4, 29).masked_fill(padding, 0)
    if name == "wav2vec_seq2seq":
        inputs = {"source": waves, "padding_mask": padding}
    elif name == "xm_transformer":
        inputs = {"src_tokens": waves, "src_lengths": lengths}
    elif "input_channels" in SETTINGS.get(name, {}):
        frames = torch.randn(4, 29, FEATURES).masked_fill(padding[..., None], 0)
        inputs = {"src_tokens": frames, "src_lengths": lengths}
    else:
        tokens = torch.randint(4, 24, (4, 29)).masked_fill(padding.flip(1), pad)
        tokens[:, -1] = Task.source_dictionary.eos()
        inputs = {"src_tokens": tokens, "src_lengths": lengths}
    return {"id": torch.arange(4), "net_input": inputs}


def engines(model):
    """fairseq's generator serves every model, and our decoder some."""
    yield StockEngine([[lambda: model]], 1, Task().build_generator, GENERATION)
    if obstacle(model) is None:
        group = Group(describe(model), [lambda: own_weights(model, model.state_dict())])
        yield FastEngine([group], best_ops(torch.device("cpu"), torch.float32))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_search_and_forced_scores_are_stock_fairseqs(architecture, files):
    model, sample = build(architecture, files), sample_for(architecture)
    generator = Task().build_generator([model], Namespace(**GENERATION))
    expected = generator.generate([model], copy.deepcopy(sample))

    batch, beam = batch_of(sample), search_of(Task.target_dictionary, BEAM, max_length=LONGEST)
    searches = [beam, replace(beam, size=2, sampling=True)]
    drawn = []
    for engine in engines(model):
        # So few tokens split the batch, and for scoring in other places than for the search.
        scheduler = Scheduler(engine, torch.device("cpu"), max_tokens=40)
        beams, samples = scheduler.run(batch, searches)
        for (found,), hypotheses in zip(beams, expected, strict=True):
            assert token_lists(found) == [tuple(each["tokens"].tolist()) for each in hypotheses]
            scores = [each["score"].item() for each in hypotheses]
            np.testing.assert_allclose(found.scores, scores, atol=1e-4)

        both = [first + second for first, second in zip(beams, samples, strict=True)]
        features = ModelFeatures(["ensemble_logprob"], scheduler, beam, None).of(batch, both)
        forced = [[each["ensemble_logprob"] for each in own] for own in features]
        searched = [np.concatenate([found.logprobs for found in own]) for own in both]
        np.testing.assert_allclose(forced, searched, atol=1e-3)
        drawn.append([token_lists(found) for (found,) in samples])
    assert drawn[0] == drawn[-1]
