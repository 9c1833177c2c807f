"""Small seeded models for the tests of ferry.torch."""

from support import require

torch = require("torch")
nn = torch.nn

WIDTH = 64


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        self.register_buffer("scale", torch.rand(width))

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu()) * self.scale


class Network(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, blocks=8, width=WIDTH):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, 100, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Quantised(torch.Tensor):
    """Integers and their scale, behind PyTorch's flatten protocol."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        options = {"dtype": scale.dtype, "device": codes.device}
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, **options)
        made.codes, made.scale = codes, scale
        return made

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Quantised(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        aten = torch.ops.aten
        if function in (aten.detach.default, aten.clone.default):
            return cls(function(args[0].codes), function(args[0].scale))
        args = [each.codes * each.scale if isinstance(each, cls) else each for each in args]
        return function(*args, **(kwargs or {}))


def quantise(model):
    for block in model.blocks:
        weight = block.up.weight.detach()
        scale = weight.abs().amax(1, keepdim=True) / 127
        block.up.weight = nn.Parameter(Quantised((weight / scale).char(), scale), False)
    return model


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs).eval()


def tokens(device, seed=0):
    return torch.randint(100, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


def nbytes(model):
    return sum(each.nbytes for each in [*model.parameters(), *model.buffers()])


def language_model(**sizes):
    transformers = require("transformers")
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 100}
    config = transformers.LlamaConfig(
        **(small | sizes), num_attention_heads=4, tie_word_embeddings=True, eos_token_id=None
    )
    return seeded(transformers.LlamaForCausalLM, config)


def peak_gpu_bytes(work):
    """The result of `work`, and the most GPU memory that PyTorch's tensors added during it."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    result = work()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
