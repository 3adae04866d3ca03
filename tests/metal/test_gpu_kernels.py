"""The Metal kernels, unchanged, through the code that launches and checks them on a Mac."""

from functools import partial

import mlx.core as mx
import pytest

from metal import reference
from metal.codec import KVCodec
from metal.gpu import dispatch
from metal.gpu.launch import Launcher
from tests.support.metal_emulation.emulator import OnCpu, TypeChecked

FORMS = [(KVCodec(64, 4, 4), 3), (KVCodec(80, 3, 2), 7), (KVCodec(128, 8, 3), 4), (KVCodec(256, 2, 8), 1)]


@pytest.fixture(scope="module")
def on_cpu(program, tmp_path_factory):
    if mx.metal.is_available():
        return mx.fast.metal_kernel
    return partial(OnCpu, compiler=program("g++"), folder=tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def type_checked(program, tmp_path):
    return partial(TypeChecked, compiler=program("clang"), folder=tmp_path)


def with_bug(make_kernel, right, wrong):
    return lambda source, **rest: make_kernel(source=source.replace(right, wrong), **rest)


def launch_both(make_kernel, codec, queries):
    launcher, x = Launcher(codec, make_kernel, mx), mx.zeros((1, 64, codec.size), mx.float16)
    return launcher.attend(mx.zeros((1, queries, codec.size)), launcher.pack(x, x), x, x)


@pytest.mark.parametrize(("codec", "queries"), FORMS, ids=str)
def test_they_agree_with_plain_mlx(on_cpu, monkeypatch, codec, queries):
    monkeypatch.setattr(mx.fast, "metal_kernel", on_cpu)
    assert isinstance(dispatch.verify_kernels(codec, queries, mx.float16), Launcher)


def test_a_long_sequence_with_large_scores_is_split_and_merged(on_cpu):
    codec = KVCodec(64, 4, 4)
    keys, values, queries = (
        mx.random.normal((1, n, 64), key=mx.random.key(n)) for n in (64 * 21, 64 * 21 + 3, 3)
    )
    arguments = (
        queries * 9,
        reference.pack(codec, keys, values[:, 3:]),
        *(x[:, :3].astype(mx.float16) for x in (keys, values)),
    )
    got = Launcher(codec, on_cpu, mx, simdgroups=2).attend(*arguments)
    assert mx.allclose(got, reference.attend(codec, *arguments), atol=1e-3)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("lane < SINK_TOKENS", "lane < 0", "'attend' differs"),
        (
            "gathered[group * 32 + lane] = sum;\nthreadgroup_barrier",
            "gathered[group * 32 + lane] = sum;\n(void)",
            "'attend' differs",
        ),
        ("float(rounded)", "0.0f", "'pack' differs"),
        ("value_norms[t]", "undeclared", "do not run"),
    ],
    ids=["sinks", "barrier", "mean", "syntax"],
)
def test_a_faulty_kernel_is_caught_and_plain_mlx_takes_over(on_cpu, monkeypatch, caplog, right, wrong, cause):
    monkeypatch.setattr(mx.fast, "metal_kernel", with_bug(on_cpu, right, wrong))
    monkeypatch.setattr(dispatch, "has_metal", lambda: True)
    assert dispatch.launcher_for.__wrapped__(*FORMS[0], mx.float16) is None
    assert cause in caplog.text


@pytest.mark.parametrize(("codec", "queries"), FORMS, ids=str)
def test_their_types_and_address_spaces_are_valid(type_checked, codec, queries):
    assert launch_both(type_checked, codec, queries).shape == (1, queries, codec.size)


@pytest.mark.parametrize(
    "wrong", ["float *p = mean;", "__global float *p = mean;", "min(token, 1u);", "bounds[0] = 1;"]
)
def test_that_check_can_fail(type_checked, wrong):
    with pytest.raises(RuntimeError, match="error"):
        launch_both(with_bug(type_checked, "key_norm = sqrt", f"{wrong} key_norm = sqrt"), *FORMS[0])
