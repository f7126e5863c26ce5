"""Models of real architectures that are small enough to train in a test."""


def tiny_gpt(**sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64} | sizes
    return GPT2LMHeadModel(GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes))


def byte_tokenizer():
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return GPT2Tokenizer({word: number for number, word in enumerate(words)}, merges=[])


def save_tiny_gpt(folder, **sizes):
    tiny_gpt(**sizes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def tiny_lm(seed=0, kind="llama", head="AutoModelForCausalLM", **settings):
    import torch
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return getattr(transformers, head).from_config(config)


def tiny_unet(seed=0):
    import diffusers
    import torch

    torch.manual_seed(seed)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DModel(8, block_out_channels=(8,), norm_num_groups=4, layers_per_block=1, **blocks)


def logits_of(model):
    import torch

    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(2, 10).reshape(2, 4)).logits
