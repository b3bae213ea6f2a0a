"""The native calls: their options, vmap, devices, memory and errors."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from plain_jax import LK, LQ, B, D, H, assert_close, normal, qkv

import rapt
import rapt.jax
from rapt.jax import _buffers


def test_the_options_are_the_native_ones():
    native = set(inspect.signature(rapt.attention_packed).parameters)
    assert set(inspect.signature(rapt.jax.attention_packed).parameters) == native - {"out"}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_the_bits_are_those_of_the_native_call(dtype, in_32_bits):
    x = [each.swapaxes(1, 2) for each in qkv(dtype)]
    options = {"layout": "bhsd", "causal": True, "dropout": 0.2, "return_lse": True}
    options |= {"mask": rapt.block_mask(rapt.masks.chunks(4), 16, 16), "sinks": [0, 1, 2, 3]}
    traced = {"seed": -5, "q_start": np.array([1, 2])}
    expected = rapt.attention(*x, **options, **traced)
    assert_close(rapt.jax.attention(*x, **options, **traced), expected, 0)
    assert_close(jax.jit(lambda t: rapt.jax.attention(*x, **options, **t))(traced), expected, 0)


def test_a_seed_keeps_all_of_its_64_bits(in_32_bits):
    options = {"dropout": 0.5, "seed": 2**63 + 2**40}
    x = qkv(np.float32)
    assert_close(rapt.jax.attention(*x, **options), rapt.attention(*x, **options), 0)


def test_a_key_drops_the_same_weights_with_and_without_jit():
    def dropping(key):
        return rapt.jax.attention(*qkv(), dropout=0.5, seed=key)

    assert_close(dropping(jax.random.key(3)), jax.jit(dropping)(jax.random.key(3)), 0)


def test_packed_sequences_take_traced_offsets():
    q, k, v = qkv(batch=())

    def packed(q, k, v, starts):
        return rapt.jax.attention_packed(
            q, k, v, [0, starts[0], LQ], [0, starts[1], LK], causal=True
        )

    def plain(q, k, v, _starts):
        parts = (np.s_[None, :3], np.s_[None, :4]), (np.s_[None, 3:], np.s_[None, 4:])
        return jnp.vstack([plain_jax.attention(q[i], k[j], v[j], causal=True)[0] for i, j in parts])

    def both_passes(f):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(f(*x)).sum(), (0, 1, 2)))(
            q, k, v, (3, 4)
        )

    assert_close(both_passes(packed), both_passes(plain))


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 2, 4)])
def test_an_empty_call_has_empty_gradients(shape):
    x = np.zeros(shape)
    assert jax.jit(jax.grad(lambda x: rapt.jax.attention(x, x, x).sum()))(x).shape == shape


ENTRIES = 3
MAPPED = dict(zip("qkv", qkv(batch=(ENTRIES, B)), strict=True)) | {
    "bias": normal(3, ENTRIES, LQ, LK),
    "mask": (normal(4, ENTRIES, B, 1, LQ, LK) > 0) | np.eye(LQ, LK, dtype=bool),
    "sinks": normal(5, ENTRIES, H),
}


@pytest.mark.parametrize(
    ("mapped", "wanted", "options", "loops"),
    [
        ("q k v", "q", {}, False),
        ("q k v mask", "bias", {"score_mod": lambda s, b, h, p, j: s * h}, False),
        ("q k v bias", "k", {"score_mod": lambda s, b, h, p, j: s * b}, True),
        ("q k v", "sinks", {}, True),
        ("q", "k", {}, False),
        ("q sinks", "v", {}, True),
    ],
)
def test_vmap_means_a_call_for_each_entry(mapped, wanted, options, loops):
    axes = {key: 1 if key in mapped.split() else None for key in MAPPED}
    arrays = {key: x.swapaxes(0, 1) if axes[key] else x[0] for key, x in MAPPED.items()}

    def program(attention):
        def entry(x):
            out, pull = jax.vjp(lambda y: attention(**{**x, wanted: y}, **options), x[wanted])
            return out, pull(out)

        return jax.jit(jax.vmap(entry, (axes,)))

    assert_close(program(rapt.jax.attention)(arrays), program(plain_jax.attention)(arrays))
    assert ("scan" in str(jax.make_jaxpr(program(rapt.jax.attention))(arrays))) == loops


def test_vmap_repeats_small_shared_keys_for_only_a_group_of_entries_at_a_time():
    q, k = normal(0, 1000, 1, 1, 64), normal(1, 32, 1, 64)
    attention = functools.partial(rapt.jax.attention, sinks=[1.0])
    mapped = jax.jit(jax.vmap(attention, (0, None, None))).lower(q, k, k).compile()
    assert mapped.memory_analysis().temp_size_in_bytes < len(q) * k.nbytes / 4
    assert_close(mapped(q, k, k)[:, 0], rapt.attention(q[:, 0], k, k, sinks=[1.0]))


@pytest.mark.parametrize(
    ("layout", "options", "heads"),
    [
        ("bshd", {"causal": True, "bias": MAPPED["bias"][0]}, H * ENTRIES),
        ("bhsd", {"mask": MAPPED["mask"][0]}, H * ENTRIES),
        ("bshd", {"bias": normal(3, 1, H, LQ, LK)}, H),
        ("bshd", {"mask": lambda b, h, p, j: j >= h}, H),
    ],
)
def test_vmap_makes_heads_of_queries_that_share_their_keys(layout, options, heads):
    def own(*x, **options):
        if layout == "bshd":
            return rapt.jax.attention(*x, **options)
        out, lse = rapt.jax.attention(*(y.swapaxes(1, 2) for y in x), layout=layout, **options)
        return out.swapaxes(1, 2), lse

    def mapped(attention):
        return jax.vmap(functools.partial(attention, return_lse=True, **options), (0, None, None))

    def both_passes(attention):
        results, pull = jax.vjp(mapped(attention), *x)
        return results, pull(results)

    x = MAPPED["q"], *qkv()[1:]
    found = jax.jit(both_passes, static_argnums=0)(own)
    assert_close(found, jax.jit(both_passes, static_argnums=0)(plain_jax.attention))
    (call,) = (e for e in jax.make_jaxpr(mapped(own))(*x).eqns if "rapt" in e.primitive.name)
    assert call.outvars[1].aval.shape[-2] == heads


def test_vmap_gives_each_entry_its_own_seed():
    x = [MAPPED[key] for key in "qkv"]
    mapped = jax.vmap(lambda x, seed: rapt.jax.attention(*x, dropout=0.5, seed=seed))
    expected = [rapt.attention(*(y[n] for y in x), dropout=0.5, seed=n) for n in range(ENTRIES)]
    assert_close(jax.jit(mapped)(x, np.arange(ENTRIES)), np.stack(expected), 0)


@pytest.mark.parametrize("kind", ["shard_map", AxisType.Auto, AxisType.Explicit])
def test_a_batch_may_be_spread_over_devices(kind):
    is_manual = kind == "shard_map"
    mesh = jax.make_mesh((2,), ("b",), (AxisType.Auto if is_manual else kind,))

    def both_passes(attention, spread, x):
        f = spread(lambda x, bias: attention(*x, bias=bias))
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)))(
            x, normal(3, LQ, LK)
        )

    def spread(f):
        return jax.shard_map(f, in_specs=(P("b"), P()), out_specs=P("b")) if is_manual else f

    with jax.set_mesh(mesh):
        found = both_passes(
            rapt.jax.attention, spread, jax.device_put(qkv(), NamedSharding(mesh, P("b")))
        )
    assert_close(found, both_passes(plain_jax.attention, lambda f: f, qkv()))


def test_the_kernels_read_and_write_the_arrays_themselves(monkeypatch):
    calls, arguments = [], _buffers._arguments
    monkeypatch.setattr(_buffers, "_arguments", lambda c: calls.append(dict(c)) or arguments(c))
    x = [jnp.asarray(each) for each in (*qkv(), normal(3, LQ, LK))]
    out = jax.jit(lambda q, k, v, bias: rapt.jax.attention(q, k, v, bias=bias))(*x)
    addresses = [each.unsafe_buffer_pointer() for each in (*x, out.block_until_ready())]
    (call,) = calls
    seen = call["q"], call["k"], call["v"], call["bias"][0], call["out"]
    assert [each.ctypes.data for each in seen] == addresses


def test_a_gradient_needs_no_memory_for_the_scores(in_32_bits):
    x = jax.ShapeDtypeStruct((1, 65536, 1, 16), np.float32)
    gradient = jax.grad(lambda *x: jnp.sin(rapt.jax.attention(*x, causal=True)).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(x, x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 4 * x.size


def test_buffers_that_are_lent_as_on_a_gpu_give_the_same_bits(monkeypatch):
    """The CPU's buffers take the GPU's way to C++, by DLPack, though with no stream."""

    def both_passes():
        def loss(x):
            return rapt.jax.attention(*x[:3], bias=x[3], dropout=0.1, seed=3).sum()

        return jax.block_until_ready(jax.jit(jax.value_and_grad(loss))([*qkv(), normal(3, LQ, LK)]))

    expected = both_passes()
    monkeypatch.setattr(_buffers, "_lent", lambda _, all_: [_buffers.OnStream(0, x) for x in all_])
    assert_close(both_passes(), expected, 0)


def test_use_backend_holds_for_what_is_traced_within_it():
    x = qkv(np.float32)
    with rapt.use_backend("reference"):
        compiled = jax.jit(rapt.jax.attention).lower(*x).compile()
    assert_close(compiled(*x), rapt.attention(*x, backend="reference"), 0)
    assert (compiled(*x) != rapt.attention(*x)).any()


def test_use_backend_reaches_a_function_that_was_traced_before():
    x, jitted = qkv(np.float32), jax.jit(rapt.jax.attention)
    usual = jitted(*x)
    with rapt.use_backend("reference"):
        assert_close(jitted(*x), rapt.attention(*x), 0)
    assert_close(jitted(*x), usual, 0)


def test_an_eager_call_is_not_compiled_for_each_start(monkeypatch):
    rapt.jax.attention(*qkv(), causal=True, q_start=1)
    monkeypatch.delattr(_buffers, "buffer_callback")
    found = rapt.jax.attention(*qkv(), causal=True, q_start=3)
    assert_close(found, rapt.attention(*qkv(), causal=True, q_start=3), 0)


@pytest.mark.parametrize(
    "change",
    [
        {"k": np.zeros((B, LK, 3, D))},
        {"q": np.zeros((LQ, D))},
        {"v": qkv(np.float32)[2]},
        {"q": qkv(np.int32)[0]},
        {"mask": np.zeros((LQ, LK))},
        {"bias": np.zeros((LQ, LK + 1))},
        {"sinks": np.zeros(H + 1)},
        {"key_mask": np.zeros(LK + 1, bool)},
        {"window": (-1, 0)},
        {"layout": "sbhd"},
        {"backend": "abacus"},
        {"score_mod": 3},
        {"k": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_call_gets_the_native_error_when_it_is_traced(change):
    call = dict(zip("qkv", qkv(), strict=True)) | change
    with pytest.raises(rapt.Error) as native:
        rapt.attention(**call)
    arrays = {key: x for key, x in call.items() if isinstance(x, np.ndarray)}
    with pytest.raises(native.type) as traced:
        jax.eval_shape(lambda arrays: rapt.jax.attention(**call | arrays), arrays)
    assert str(traced.value) == str(native.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda x: {"softcap": x}, "softcap is traced"),
        (lambda x: {"window": (x, 0)}, "window is traced"),
        (lambda x: {"scale": jnp.ones(2) * x}, "scale is float32 of shape"),
        (lambda x: {"dropout": 0.1}, "without seed"),
        (lambda x: {"dropout": 0.1, "seed": x}, "seed"),
        (lambda x: {"dropout": 0.1, "seed": jax.random.split(jax.random.key(0))}, "one key"),
        (lambda x: {"out": x}, "'out' is an unexpected keyword"),
        (lambda x: {"q_start": np.array([2**40, 0])}, "jax_enable_x64"),
    ],
)
def test_what_jax_cannot_give_is_refused(options, words, in_32_bits):
    with pytest.raises(rapt.Error, match=words):
        jax.eval_shape(lambda x: rapt.jax.attention(*qkv(), **options(x)), 1.0)


def test_a_fault_in_a_traced_value_is_raised_when_the_program_runs():
    packed = jax.jit(lambda offsets: rapt.jax.attention_packed(*qkv(batch=()), offsets, [0, LK]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="cu_seqlens_q"):
        packed(np.array([0, LQ + 1])).block_until_ready()


@pytest.mark.parametrize("key", ["q", "k", "bias"])
def test_the_native_call_sends_a_tracer_here(key):
    call = dict(zip("qkv", qkv(), strict=True), bias=np.zeros((LQ, LK)))
    with pytest.raises(rapt.ArgumentTypeError, match=rf"{key} is being traced.*rapt\.jax"):
        jax.jit(lambda x: rapt.attention(**call | {key: x}))(call[key])
