import argparse
import collections
import io
import os
import pickle
import sys
import types
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxsparse.interop import read_state_dict

STATE = {
    "conv.weight": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "norm.bias": np.array([1.5, -2], jnp.bfloat16),
    "norm.num_batches_tracked": np.array(7),
}
KINDS = {"float32": "FloatStorage", "bfloat16": "BFloat16Storage", "int64": "LongStorage"}


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.fixture
def torch_save(monkeypatch, tmp_path):
    """Writes either format of torch.save. Each tensor lies transposed in its storage, from 1 on."""
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    for module, names in ((torch, KINDS.values()), (utils, ["_rebuild_tensor_v2"])):
        monkeypatch.setitem(sys.modules, module.__name__, module)
        vars(module).update({n: type(n, (), {"__module__": module.__name__}) for n in names})

    def save(root, legacy=False, offset=1):
        storages = {}

        class Pickler(pickle.Pickler):
            def reducer_override(self, value):
                if not isinstance(value, np.ndarray):
                    return NotImplemented
                storages[key := str(len(storages))] = np.insert(value.T.ravel(), 0, 9)
                strides = tuple(int(np.prod(value.shape[:axis])) for axis in range(value.ndim))
                return utils._rebuild_tensor_v2, (Calls(key), offset, value.shape, strides, False)

            def persistent_id(self, value):
                if isinstance(value, Calls) and isinstance(key := value.call[0], str):
                    kind = getattr(torch, KINDS[storages[key].dtype.name])
                    return "storage", kind, key, "cuda:0", len(storages[key]), *[None] * legacy

        Pickler(pickled := io.BytesIO(), 2).dump(root)
        path = tmp_path / "model.pth"
        if legacy:
            head = [pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {})]
            tail = [len(data).to_bytes(8, "little") + data.tobytes() for data in storages.values()]
            keys = pickle.dumps(list(storages), 2)
            path.write_bytes(b"".join([*head, pickled.getvalue(), keys, *tail]))
            return path
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", pickled.getvalue())
            for key, data in storages.items():
                archive.writestr(f"model/data/{key}", data.tobytes())
        return path

    return save


def assert_state(found, expected=STATE):
    assert sorted(found) == sorted(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(found[key], array, strict=True)


both_formats = pytest.mark.parametrize("legacy", [False, True])


@both_formats
def test_finds_the_weights_in_a_training_checkpoint(torch_save, legacy):
    weights = collections.OrderedDict(STATE)
    weights._metadata = {"": {"version": 1}}
    checkpoint = {"best": np.float64(0.7), "state_dict": weights, "optimizer": {"m": np.array(1)}}
    assert_state(read_state_dict(torch_save(checkpoint, legacy)))


def test_other_nested_dicts_give_dotted_keys(torch_save):
    assert_state(read_state_dict(torch_save({"ema": STATE})), {f"ema.{k}": STATE[k] for k in STATE})


def test_reads_safetensors_and_npz(tmp_path):
    safetensors.numpy.save_file(STATE, tmp_path / "model.safetensors")
    assert_state(read_state_dict(tmp_path / "model.safetensors"))
    plain = {"conv.weight": STATE["conv.weight"]}
    np.savez(tmp_path / "model.npz", **plain)
    assert_state(read_state_dict(tmp_path / "model.npz"), plain)


@both_formats
def test_pickled_objects_are_refused_or_skipped_and_never_built(torch_save, tmp_path, legacy):
    marker = tmp_path / "ran"
    objects = {"hook": Calls(os.mkdir, str(marker)), "config": argparse.Namespace(rate=0.1)}
    path = torch_save({**objects, "model": STATE}, legacy)
    with pytest.raises(ValueError, match=r"pickled \w+\.mkdir.*skip_objects=True"):
        read_state_dict(path)
    assert_state(read_state_dict(path, skip_objects=True))
    assert not marker.exists()


def test_npz_objects_are_not_unpickled(tmp_path):
    np.savez(tmp_path / "model.npz", hook=np.array(Calls(os.mkdir, str(tmp_path / "ran"))))
    with pytest.raises(ValueError, match="Cannot read the checkpoint"):
        read_state_dict(tmp_path / "model.npz")
    assert not (tmp_path / "ran").exists()


@both_formats
@pytest.mark.parametrize("offset", [-1, 2, 2**70])
def test_a_tensor_outside_its_storage_is_an_error(torch_save, legacy, offset):
    with pytest.raises(ValueError, match="Cannot read the checkpoint"):
        read_state_dict(torch_save(STATE, legacy, offset))


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_truncated_file_is_an_error_that_names_it(torch_save, form):
    path = torch_save(STATE, form == "legacy")
    whole = safetensors.numpy.save(STATE) if form == "safetensors" else path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"Cannot read the checkpoint .*model\.pth"):
            read_state_dict(path)


def test_other_files_are_named_for_what_they_are(torch_save, tmp_path):
    with pytest.raises(ValueError, match="holds no tensors"):
        read_state_dict(torch_save({"epoch": 3}))
    (tmp_path / "pointer.pth").write_text("version 1\noid sha256:00\nsize 12\n")
    with pytest.raises(ValueError, match="Git LFS"):
        read_state_dict(tmp_path / "pointer.pth")
    with pytest.raises(FileNotFoundError):
        read_state_dict(tmp_path / "absent.pth")
