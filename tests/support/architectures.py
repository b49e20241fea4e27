"""Stock architectures of transformers at tiny sizes, each with its inputs and companions."""

import string
from dataclasses import dataclass, field

import numpy as np

from support.families import CONFIGS, IMAGE, SIZES, TEXT, library
from support.methods import need_torch

IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
DECODER = TEXT | IDS | {"num_key_value_heads": 2, "head_dim": 4}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "vocab_size": 20}
T5 |= {"decoder_start_token_id": 0}
BART = IDS | {"d_model": 16, "vocab_size": 20, "decoder_start_token_id": 0}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 24}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 16}
WHISPER |= {"begin_suppress_tokens": None}
WAVES = SIZES | {"vocab_size": 20, "intermediate_size": 24, "num_conv_pos_embeddings": 4}
WAVES |= {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [4, 3], "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embedding_groups": 2}
VIT = IMAGE | {"intermediate_size": 24}
TOWERS = {"text_config": TEXT | IDS, "vision_config": VIT}
SWIN = {"image_size": 12, "patch_size": 2, "embed_dim": 8, "window_size": 3}
SWIN |= {"depths": [1, 1], "num_heads": [2, 2]}
CONVNEXT = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "patch_size": 2}
GPT = {"n_embd": 16, "n_layer": 1, "n_head": 4, "vocab_size": 20} | IDS
OPT = TEXT | IDS | {"ffn_dim": 24, "word_embed_proj_dim": 16}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


@dataclass(frozen=True)
class Architecture:
    name: str
    takes: str  # words of: text, answer, image, waves, spectra
    options: dict = field(default_factory=dict)
    by_hand: str = ""  # "untie" gives the output layer a weight of its own before the base is saved
    refused: str = ""  # the layers whose LoRA an adapter cannot hold

    def __str__(self):
        return "-".join(filter(None, [self.name, self.by_hand]))


ARCHITECTURES = [
    Architecture("BertForMaskedLM", "text", TEXT),
    Architecture("BertForMaskedLM", "text", TEXT, "untie"),
    Architecture("RobertaForTokenClassification", "text", TEXT),
    Architecture("DistilBertForQuestionAnswering", "text", CONFIGS["distilbert"]),
    Architecture("AlbertForMaskedLM", "text", TEXT | {"embedding_size": 8}),
    Architecture("ElectraForSequenceClassification", "text", TEXT | {"embedding_size": 8}),
    Architecture("MPNetModel", "text", TEXT),
    Architecture(
        "ModernBertForMaskedLM", "text", TEXT | IDS | {"cls_token_id": 0, "sep_token_id": 2}
    ),
    Architecture("GPT2LMHeadModel", "text", GPT),
    Architecture("GPT2LMHeadModel", "text", GPT, "untie"),
    Architecture("LlamaForCausalLM", "text", DECODER | TIED),
    Architecture("LlamaForCausalLM", "text", DECODER | TIED, "untie"),
    Architecture("MistralForCausalLM", "text", DECODER | UNTIED),
    Architecture("Gemma2ForCausalLM", "text", DECODER),
    Architecture("Phi3ForCausalLM", "text", DECODER),
    Architecture("OPTForCausalLM", "text", OPT),
    Architecture("GPTNeoXForCausalLM", "text", TEXT | IDS | {"rotary_pct": 0.5}),
    Architecture("MixtralForCausalLM", "text", EXPERTS | {"num_local_experts": 3}),
    Architecture("Qwen3MoeForCausalLM", "text", EXPERTS | TIED | {"num_experts": 3}),
    Architecture(
        "Qwen2MoeForCausalLM",
        "text",
        EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 8},
    ),
    Architecture("T5ForConditionalGeneration", "text answer", T5),
    # As Flan-T5 is: its config says tied, whatever it is told, and its file holds both.
    Architecture("T5ForConditionalGeneration", "text answer", T5 | UNTIED, "untie"),
    Architecture("BartForConditionalGeneration", "text answer", BART),
    Architecture("BartForConditionalGeneration", "text answer", BART, "untie"),
    Architecture("MarianMTModel", "text answer", BART),
    Architecture("WhisperForConditionalGeneration", "spectra answer", WHISPER),
    Architecture("Wav2Vec2ForCTC", "waves", WAVES),
    Architecture("WavLMForCTC", "waves", WAVES, refused="*.attention"),
    Architecture("HubertForSequenceClassification", "waves", WAVES),
    Architecture("ViTForImageClassification", "image", VIT),
    Architecture("SwinForImageClassification", "image", SWIN),
    Architecture("ConvNextForImageClassification", "image", CONVNEXT),
    Architecture("ResNetForImageClassification", "image", CONFIGS["resnet"]),
    Architecture("Dinov2Model", "image", IMAGE),
    Architecture("CLIPModel", "text image", TOWERS | {"projection_dim": 8}),
    Architecture("SiglipModel", "text image", TOWERS, refused="*.head.attention"),
]
BY_NAME = {str(each): each for each in ARCHITECTURES}


def untie(model):
    head, torch = model.get_output_embeddings(), need_torch()
    head.weight = torch.nn.Parameter(head.weight.detach() + 0.2 * torch.randn_like(head.weight))


def opened_base(architecture, folder, **options):
    """A random model, saved with its tokenizer and preprocessor, and opened as a user does."""
    torch, cls = need_torch(), getattr(library(), architecture.name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**architecture.options))
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.add_(0.2 * torch.randn_like(tensor))
    if architecture.by_hand:
        untie(model)
    model.save_pretrained(folder)
    for part in preparers(architecture).values():
        part.save_pretrained(folder)
    return cls.from_pretrained(folder, **options)


def tokenizer():
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *string.ascii_lowercase[:15]]
    return library().BertTokenizer(vocab={word: at for at, word in enumerate(words)})


def preparers(architecture):
    """By the name of the input that each prepares. None has the settings of its class."""
    made, takes = {}, architecture.takes.split()
    if {"text", "answer"} & {*takes}:
        made["text"] = tokenizer()
    if "image" in takes:
        cls = getattr(library(), "ViTImageProcessorPil", None) or library().ViTImageProcessor
        made["image"] = cls(size={"height": 12, "width": 12}, image_mean=[0.1, 0.2, 0.3])
    if "waves" in takes:
        made["waves"] = library().Wav2Vec2FeatureExtractor(do_normalize=False)
    if "spectra" in takes:
        made["spectra"] = library().WhisperFeatureExtractor(8, 120, 10, 1, 40)
    return made


def prepared(architecture, folder):
    """The model's inputs, made by the tokenizer and the preprocessor that a folder holds."""
    rng, inputs = np.random.default_rng(0), {}
    takes = architecture.takes.split()
    for kind, part in preparers(architecture).items():
        part = type(part).from_pretrained(folder)
        if kind == "text":
            ids = part(["a b c d", "o n z l"], return_tensors="pt")["input_ids"]
            inputs |= {"input_ids": ids} if "text" in takes else {}
            inputs |= {"decoder_input_ids": ids.flip(0)} if "answer" in takes else {}
        elif kind == "image":
            images = list(rng.integers(0, 256, (2, 17, 19, 3), "uint8"))
            inputs |= part(images, return_tensors="pt")
        else:
            sounds = list(rng.normal(size=(2, 120)).astype("float32"))
            inputs |= part(sounds, sampling_rate=part.sampling_rate, return_tensors="pt")
    return inputs


def output_of(model, inputs):
    with need_torch().no_grad():
        return first_output(model.eval()(**inputs))


def first_output(outputs):
    return next(iter(outputs.values()))
