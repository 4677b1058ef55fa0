"""PyTorch and Hugging Face models, against members worked out from their own layers."""

import copy
import importlib

import frameworks
import numpy as np
import oracle
import pytest

import bvdjax

torch = frameworks.load("torch")
prune = importlib.import_module("torch.nn.utils.prune")
nn, F = torch.nn, torch.nn.functional

X = torch.from_numpy(np.random.default_rng(0).normal(size=(6, 4)).astype("f"))
Y = torch.arange(6) % 3
SOFTMAX = "cross_entropy"


class Net(nn.Module):
    def __init__(self, seed, tail=lambda net, h: net.head(h), outputs=3):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Tanh())
        self.body[1].running_mean.normal_()
        self.head, self.value, self.tail = nn.Linear(5, outputs), nn.Linear(5, 1), tail

    def forward(self, x):
        return self.tail(self, self.body(x))


def units(hidden, weight, bias=0):
    """One trial's members, `[member, example, output]`."""
    return (hidden.shape[1] * hidden.T[..., None] * weight.T[:, None] + bias).detach().numpy()


def members(nets):
    nets = [copy.deepcopy(net).eval() for net in nets]
    return np.stack([units(net.body(X), net.head.weight, net.head.bias) for net in nets])


def test_modules_and_state_dicts_on_tensors_arrays_dicts_and_loaders():
    nets = [Net(seed) for seed in range(2)]
    states = [nn.DataParallel(net).state_dict() for net in nets]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4, shuffle=True)
    for parameters, test_set in [
        (nets, (X, Y)),
        (states, (X.double().numpy(), Y.numpy())),
        (states, ({"x": X, "labels": Y},)),
        (nets, (loader,)),
    ]:
        result = bvdjax.decompose_model(Net(9), parameters, *test_set, loss=SOFTMAX)
        oracle.assert_terms(result, members(nets), Y, SOFTMAX, rtol=1e-4)
    error = np.mean(members(nets).mean(1).argmax(-1) != Y.numpy())
    assert bvdjax.decompose_model(Net(9), states, X, Y, "zero_one").risk == pytest.approx(error)


def one_by_one(net, h):
    image = h[..., None, None] * torch.tensor([[0.5, 1.5]])
    return F.conv2d(image, net.head.weight[..., None, None], net.head.bias).mean((2, 3))


@pytest.mark.parametrize(
    ("tail", "scale", "output"),
    [
        (lambda net, h: F.log_softmax(net.head(h) / 0.5, dim=1), 2, None),
        (lambda net, h: h @ net.head.weight.T + net.head.bias, 1, None),
        (lambda net, h: torch.einsum("nm,cm->nc", h, net.head.weight) + net.head.bias, 1, None),
        (lambda net, h: (net.head(h).mul_(3), net.value(h)), 3, None),
        (lambda net, h: {"value": net.value(h), "policy": net.head(h)}, 1, "policy"),
        (lambda net, h: nn.Softmax(1)(net.head(h)), 1, None),
        (one_by_one, 1, None),
    ],
)
def test_what_follows_the_head_is_folded_in(tail, scale, output):
    nets = [Net(seed, tail) for seed in range(2)]
    result = bvdjax.decompose_model(nets[0], nets, X, Y, SOFTMAX, output=output)
    oracle.assert_terms(result, scale * members(nets), Y, SOFTMAX, rtol=1e-4)


@pytest.mark.parametrize("after", [nn.Identity(), nn.Sigmoid()])
def test_a_binary_logit_stands_for_two_classes(after):
    nets = [Net(seed, lambda net, h: after(net.head(h)).squeeze(), outputs=1) for seed in range(2)]
    result = bvdjax.decompose_model(nets[0], nets, X, (Y % 2).float(), SOFTMAX)
    oracle.assert_terms(result, members(nets) * [0, 1], Y % 2, SOFTMAX, rtol=1e-4)


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (lambda net, h: net.head(h).softmax(0), "does not reproduce"),
        (lambda net, h: net.head(h).sigmoid(), "does not reproduce"),
        (lambda net, h: net.head(h).relu(), "does not reproduce"),
        (lambda net, h: net.head(h) + h[:, :3], "does not reproduce"),
        (lambda net, h: net.head(h).argmax(1), "does not come from a linear layer"),
        (lambda net, h: {"a": net.value(h), "b": net.head(h)}, "Pass output="),
    ],
)
def test_a_model_with_no_head_is_refused(tail, message):
    with pytest.raises(ValueError, match=message):
        bvdjax.decompose_model(Net(0, tail), None, X, Y, SOFTMAX)


def test_rounding_in_bfloat16_is_told_from_a_cap_on_the_logits():
    nets = [Net(seed).bfloat16() for seed in range(2)]
    result = bvdjax.decompose_model(nets[0], nets, X, Y, SOFTMAX)
    oracle.assert_terms(result, members([Net(0), Net(1)]), Y, SOFTMAX, rtol=0.05)
    capped = Net(0, lambda net, h: (4 * net.head(h)).tanh()).bfloat16()
    with pytest.raises(ValueError, match="does not reproduce"):
        bvdjax.decompose_model(capped, None, X, Y, SOFTMAX)


def test_a_state_dict_that_does_not_fit_is_refused():
    net = Net(0)
    with pytest.raises(ValueError, match="lacks 'body"):
        bvdjax.decompose_model(net, [dict(net.named_parameters())], X, Y, SOFTMAX)
    with pytest.raises(ValueError, match="not a checkpoint"):
        bvdjax.decompose_model(net, [{"model": net.state_dict()}], X, Y, SOFTMAX)


def test_the_model_is_left_as_it_was_also_after_an_error():
    def counting(net, h):
        net.body[1].num_batches_tracked += 1
        return net.head(h + 0 * torch.rand(1))

    net, other = Net(0, counting), Net(1).state_dict()
    net.body[2].eval()

    def state():
        tensors = {name: value.tolist() for name, value in net.state_dict().items()}
        parameters = [(id(p), p.grad, p.requires_grad) for p in net.parameters()]
        modes = [part.training for part in net.modules()]
        return tensors, parameters, modes, torch.get_rng_state().tolist(), torch.is_grad_enabled()

    before = state()
    bvdjax.decompose_model(net, [net, other], X, Y, SOFTMAX, depth=2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        bvdjax.decompose_model(net, [other, net], X[:, :3], Y, SOFTMAX)
    assert state() == before


def test_what_a_pass_caches_in_the_model_is_undone():
    """As a rotary embedding does, this one keeps a buffer and a note of its size in step."""

    def caching(net, h):
        if len(h) > net.cached_rows:
            net.cached_rows, net.ones = len(h), torch.ones(len(h), 1)
        return net.head(h * net.ones[: len(h)])

    nets = [Net(seed, caching).eval() for seed in range(2)]
    for net in nets:
        net.cached_rows = 2
        net.register_buffer("ones", torch.ones(2, 1), persistent=False)
        prune.identity(net.head, "weight")
    model, weight = nets[0], nets[0].head.weight
    expected = np.stack([units(net.body(X), net.head.weight, net.head.bias) for net in nets])
    batches = [(X[:3], Y[:3]), (X[3:], Y[3:])]
    result = bvdjax.decompose_model(model, [n.state_dict() for n in nets], batches, loss=SOFTMAX)
    oracle.assert_terms(result, expected, Y, SOFTMAX, rtol=1e-4)
    assert (model.cached_rows, len(model.ones)) == (2, 2)
    assert model.head.weight is weight


class Adapted(nn.Module):
    def __init__(self, base, adapter_first):
        super().__init__()
        self.base, self.adapter_first = base, adapter_first
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        if self.adapter_first:
            return 3 * self.up(self.down(x)) + self.base(x)
        return self.base(x) + 3 * self.up(self.down(x))

    def merged(self):
        layer = copy.deepcopy(self.base).requires_grad_(False)
        layer.weight += 3 * (self.up.weight @ self.down.weight).detach()
        layer.bias += 3 * self.up(self.down.bias).detach()
        return layer


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_lora_gives_the_terms_of_the_merged_weights(adapter_first, depth):
    nets = [Net(seed, lambda net, h: (net.head(h) / 2).log_softmax(1)) for seed in range(2)]
    merged = copy.deepcopy(nets)
    for net, plain in zip(nets, merged):
        net.body[0], net.head = (Adapted(base, adapter_first) for base in (net.body[0], net.head))
        plain.body[0], plain.head = net.body[0].merged(), net.head.merged()
    result, expected = (
        bvdjax.decompose_model(trials[0], trials, X, Y, SOFTMAX, depth=depth)
        for trials in (nets, merged)
    )
    assert result.members == expected.members
    for name in "risk", "bias", "variance", "diversity":
        assert getattr(result, name) == pytest.approx(getattr(expected, name), rel=1e-4)


@pytest.mark.filterwarnings("error")
def test_a_model_alone_gives_its_risk_and_diversity_with_no_warning():
    net = Net(0)
    result = bvdjax.decompose_model(net, None, X, Y, SOFTMAX)
    expected = oracle.per_example(members([net]), Y, SOFTMAX)
    for name in "risk", "diversity":
        assert getattr(result, name) == pytest.approx(expected[name].mean(), rel=1e-4)


def test_batches_are_halved_when_memory_runs_out():
    def small(net, h):
        if len(h) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return net.head(h)

    nets = [Net(seed, small) for seed in range(2)]
    with torch.inference_mode():
        result = bvdjax.decompose_model(nets[0], nets, X.clone(), Y, SOFTMAX)
    oracle.assert_terms(result, members(nets), Y, SOFTMAX, rtol=1e-4)


def test_depth_takes_the_units_of_an_earlier_layer():
    nets, expected = [Net(seed).eval() for seed in range(2)], []
    for net in nets:
        jacobian = torch.autograd.functional.jacobian(lambda x, net=net: net(x).sum(0), X)
        paths = (jacobian * X).permute(2, 1, 0)
        expected.append((4 * paths + net(X) - paths.sum(0)).detach().numpy())
    result = bvdjax.decompose_model(nets[0], nets, X, Y, SOFTMAX, depth=2)
    oracle.assert_terms(result, expected, Y, SOFTMAX, rtol=1e-4)


TOKENS = torch.from_numpy(np.random.default_rng(0).integers(2, 11, size=(3, 5)))
MASK = (torch.arange(5) < torch.tensor([[5], [2], [4]])).long()
TEXT = {"input_ids": TOKENS * MASK, "attention_mask": MASK}
LABELS = torch.where(MASK == 1, TOKENS, -100)
TINY = {"vocab_size": 11, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "num_labels": 3}
LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny(name):
    kind = getattr(frameworks.load("transformers"), name)
    sizes = {"intermediate_size": 8, "initializer_range": 0.5}
    if name.startswith("T5"):
        sizes = {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    return [kind(kind.config_class(**TINY, **LAYERS, **sizes)).eval() for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("BertForSequenceClassification", Y[:3]),
        ("GPT2ForSequenceClassification", Y[:3]),
        ("BertForTokenClassification", torch.where(MASK == 1, TOKENS % 3, -100)),
        ("BertForMaskedLM", torch.where(TOKENS % 2 == 0, LABELS, -100)),
        ("GPT2LMHeadModel", LABELS),
        ("T5ForConditionalGeneration", LABELS[:, :3].contiguous()),
    ],
)
def test_the_risk_is_the_loss_that_transformers_reports(name, labels):
    models, batch = tiny(name), TEXT | {"labels": labels}
    states = [model.state_dict() for model in models]
    result = bvdjax.decompose_model(models[0], states, [batch], loss=SOFTMAX)
    assert result.risk == pytest.approx(np.mean([m(**batch).loss.item() for m in models]), 1e-5)


def test_a_language_models_tokens_however_they_are_labelled(monkeypatch):
    monkeypatch.setattr("bvdjax.reading.reader.LARGE_HEAD", 10)  # so that later batches skip it
    models, real = tiny("GPT2LMHeadModel"), MASK[:, 1:] == 1
    hidden = [model.transformer(**TEXT).last_hidden_state[:, :-1][real] for model in models]
    z = [units(h, model.transformer.wte.weight) for h, model in zip(hidden, models)]
    expected = oracle.per_example(z, TOKENS[:, 1:][real], SOFTMAX)
    ragged = [{"input_ids": row[None, :length]} for row, length in zip(TOKENS, MASK.sum(1))]
    shifted = TOKENS[:, :-1], LABELS[:, 1:]
    for test_set in (TEXT,), (TEXT, TEXT["input_ids"]), (TEXT, LABELS[:, 1:]), shifted, (ragged,):
        result = bvdjax.decompose_model(
            models[0], models, *test_set, loss=SOFTMAX, per_example=True
        )
        for name, values in expected.items():
            np.testing.assert_allclose(getattr(result, name), values, 1e-4, err_msg=name)


@pytest.mark.slow
def test_distilgpt2s_risk_is_the_loss_that_transformers_reports():
    transformers, name = frameworks.load("transformers"), "distilbert/distilgpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    texts = ["A network is an ensemble of its units.", "They often disagree."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    result = bvdjax.decompose_model(model, None, batch, loss=SOFTMAX)
    assert result.risk == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert (result.members, result.examples) == (768, batch.attention_mask.sum() - 2)


class Recurrent(nn.Module):
    def __init__(self, seed, kind):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.head = nn.Linear(2, 4), nn.Linear(5, 3)
        self.rnn = kind(4, 5, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.head(self.rnn(self.first(x))[0][:, -1])


class LikeCudnn(torch.overrides.TorchFunctionMode):
    """Refuses, as cuDNN does, the backward pass of an RNN that ran in evaluation mode."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def refuse(gradient):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

        result = function(*args, **kwargs or {})
        is_rnn = getattr(function, "__name__", "") in ("lstm", "gru", "rnn_tanh")
        if is_rnn and torch.backends.cudnn.enabled and not args[-3] and result[0].requires_grad:
            result[0].register_hook(refuse)
        return result


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]
)
def test_the_units_before_an_rnn_need_no_backward_pass_through_cudnn(kind, device):
    nets, x, expected = [Recurrent(seed, kind).eval() for seed in range(2)], X.reshape(6, 2, 2), []
    for net in nets:  # the first layer's units are the inputs
        paths = torch.autograd.functional.jacobian(lambda gate, n=net: n(x * gate), torch.ones(2))
        expected.append((2 * paths.movedim(-1, 0) + net(x) - paths.sum(-1)).detach().numpy())
    with LikeCudnn():
        with pytest.raises(RuntimeError, match="training mode"):
            nets[0](x).sum().backward()
        nets = [net.to(device) for net in nets]
        result = bvdjax.decompose_model(nets[0], nets, x, Y, SOFTMAX, depth=2)
    rtol = 1e-3 if device == "cpu" else 0.05  # a GPU may multiply in TF32
    oracle.assert_terms(result, np.stack(expected), Y, SOFTMAX, rtol=rtol)
    assert torch.backends.cudnn.enabled
