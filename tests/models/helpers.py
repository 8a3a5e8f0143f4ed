import torch
import transformers
from safetensors.torch import save_file

from colo.tasks import CausalLM, ImageClassification, MaskedLM, Seq2Seq

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "vocab_size": 260, "num_key_value_heads": 2}
FAMILIES = {
    "llama": (CausalLM(), {**DECODER, "tie_word_embeddings": True, "pad_token_id": 3}),
    "qwen2": (CausalLM(), DECODER),
    "mixtral": (CausalLM(), {**DECODER, "num_local_experts": 12}),
    "gpt2": (CausalLM(), {"vocab_size": 260, "n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 64}),
    "bert": (MaskedLM(), {**SIZES, "vocab_size": 260}),
    "t5": (Seq2Seq(), {"vocab_size": 260, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
    "vit": (ImageClassification(), {**SIZES, "image_size": 16, "patch_size": 4}),
    "resnet": (ImageClassification(), {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
}
AUTO = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "text_classification": transformers.AutoModelForSequenceClassification,
    "image_classification": transformers.AutoModelForImageClassification,
}


def family(name, **changes):
    """The family's task, and a real model made by transformers alone."""
    task, sizes = FAMILIES[name]
    torch.manual_seed(0)
    return task, AUTO[task.name].from_config(transformers.AutoConfig.for_model(name, **{**sizes, **changes}))


def scrambled(model):
    """No weight or buffer keeps a value that initialisation could give by accident."""
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand_like(tensor) / 10 if tensor.is_floating_point() else 7)
    return model


def assert_starts_as(built, reference):
    assert list(dict(built.module.named_parameters())) == list(dict(reference.named_parameters()))
    for name, expected in reference.state_dict().items():
        torch.testing.assert_close(built.weights(name), expected, rtol=0, atol=0, msg=name)
    torch.testing.assert_close(dict(built.module.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)


def export(built, folder):
    """The export as the trainer writes it: the module's own names, and a tied weight once."""
    built.save_assets(folder)
    names = [name for name, _ in (*built.module.named_parameters(), *built.module.named_buffers())]
    state = built.module.state_dict()
    read = built.weights or state.get
    save_file({name: read(name) for name in names if name in state}, folder / "model.safetensors")
    return folder
