import itertools
import json
import os
import pickle
import random
import tracemalloc
import zipfile
from argparse import Namespace

import pytest

from slurm_ci.agent.checkpoints.distributed import covers
from slurm_ci.agent.checkpoints.verify import verify
from tests.support.checkpoints import archive, distributed, safetensors, write


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


RANKS = archive({"dp_world_size": 2, "mp_world_size": 2})
ARGS = archive({"args": Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)})
INDEX = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
LAYOUTS = {
    "dcp": distributed(),
    "torch": {"model.pt": archive()},
    "safetensors": {
        "model.safetensors.index.json": json.dumps({"weight_map": INDEX}),
        **{file: safetensors(key) for key, file in INDEX.items()},
    },
    "deepspeed": {
        "latest": "step5",
        **{f"step5/mp_rank_0{m}_model_states.pt": RANKS for m in "01"},
        **{
            f"step5/bf16_zero_pp_rank_{d}_mp_rank_0{m}_optim_states.pt": archive()
            for d, m in itertools.product("01", "01")
        },
    },
    "megatron": {
        "latest_checkpointed_iteration.txt": "5\r\n",
        **{
            f"iter_0000005/mp_rank_0{t}_00{p}/model_optim_rng.pt": ARGS
            for t, p in itertools.product("01", "01")
        },
    },
    "megatron-distributed": {
        "latest_checkpointed_iteration.txt": "5",
        "iter_0000005/common.pt": archive(),
        "iter_0000005/metadata.json": '{"sharded_backend": "torch_dist"}',
        **under("iter_0000005", distributed()),
    },
}


def problems(path, deep=True):
    answer = verify(str(path), deep)
    assert json.loads(json.dumps(answer)) == answer
    assert answer["checkpoints"]
    return "; ".join(each["problem"] for each in answer["checkpoints"] if each["problem"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_checkpoints_are_recognised(tmp_path, layout):
    write(tmp_path / "run" / "ckpt", {**LAYOUTS[layout], "notes.txt": "hello", "tokens.bin": "1"})
    assert problems(tmp_path) == ""
    assert verify(str(tmp_path))["checkpoints"][0]["layout"] == layout.split("-")[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_file_cut_short_is_found(tmp_path, layout):
    files = LAYOUTS[layout]
    for name, data in files.items():
        for size in {0, 3, len(data) // 2, len(data) - 1} if len(data) > 9 else [0]:
            write(tmp_path, {**files, name: data[:size]})
            assert os.path.basename(name) in problems(tmp_path, deep=False), (name, size)


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"torch"}))
def test_any_missing_file_is_found(tmp_path, layout):
    files = LAYOUTS[layout]
    # Newer releases of Megatron have no common.pt, and no tool needs the pointer to load a tag.
    needed = [name for name in files if not name.startswith("latest") and "common" not in name]
    for index, lost in enumerate(needed):
        folder = write(tmp_path / str(index), {k: v for k, v in files.items() if k != lost})
        assert problems(folder), lost


@pytest.mark.parametrize(
    ("layout", "lost"),
    [("deepspeed", "pp_rank_1"), ("deepspeed", "mp_rank_01"), ("megatron", "_001/")],
)
def test_the_last_ranks_missing_altogether_are_found(tmp_path, layout, lost):
    write(tmp_path, {name: data for name, data in LAYOUTS[layout].items() if lost not in name})
    assert lost.strip("/") in problems(tmp_path)


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({**LAYOUTS["deepspeed"], "latest": "step6"}, "latest names step6, which is missing"),
        ({"latest_checkpointed_iteration.txt": "6"}, "names iter_0000006, which is missing"),
        ({"iter_0000006/common.pt": archive()}, "metadata.json is missing"),
        ({"iter_0000006/notes.txt": ""}, "metadata.json is missing"),
        (distributed([(0, 2)]), "the chunks of w do not add up to its shape [4, 3]"),
        (distributed([(0, 2), (1, 2)]), "the chunks of w do not add up"),
        ({**distributed(), "__1_0.distcp": bytes(999)}, "was never written"),
        ({**distributed(), "__1_0.distcp": b"x" + archive()[1:]}, "__1_0.distcp is damaged"),
        ({**distributed(), "__0_0.distcp": safetensors(*"abcdefgh")[:-1]}, "is cut short"),
        ({**distributed(), ".metadata": pickle.dumps([1])}, "is not the metadata"),
        ({**LAYOUTS["safetensors"], INDEX["b"]: safetensors("c")}, "lacks b"),
        ({"a.safetensors": safetensors("a") + b"x"}, "is too long"),
        ({"a.safetensors": b"\xff" * 20}, "does not start as a safetensors file"),
        ({"model.pt": b"<html>"}, "does not start as a file from torch.save"),
        ({"m.safetensors.index.json": '{"weight_map": {"a": "../x"}}'}, "outside the checkpoint"),
    ],
)
def test_problems_are_named(tmp_path, files, problem):
    assert problem in problems(write(tmp_path, files))


@pytest.mark.parametrize(("layout", "name"), [("torch", "model.pt"), ("dcp", "__1_0.distcp")])
def test_a_flipped_bit_is_found_by_its_checksum(tmp_path, layout, name):
    write(tmp_path, {**LAYOUTS[layout], name: archive().replace(b"weights", b"weighty", 1)})
    assert "Bad CRC-32" in problems(tmp_path)
    assert problems(tmp_path, deep=False) == ""


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol(tmp_path, protocol):
    assert problems(write(tmp_path, distributed(protocol=protocol))) == ""


def test_a_pickle_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path / "a", {".metadata": pickle.dumps(MakesAFolder())})
    write(tmp_path / "b", {"mp_rank_00_model_states.pt": archive(MakesAFolder())})
    assert "is not the metadata" in problems(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_damage_never_crashes(tmp_path, layout):
    chance = random.Random(layout)
    files = {
        name: data if isinstance(data, bytes) else data.encode()
        for name, data in LAYOUTS[layout].items()
    }
    write(tmp_path, files)
    found = 0
    for _ in range(150):
        name = chance.choice(sorted(files))
        data = bytearray(files[name])
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        found += bool(problems(write(tmp_path, {name: bytes(data)})))
        write(tmp_path, {name: files[name]})
    assert found > 75


def test_memory_does_not_grow_with_the_weights(tmp_path):
    with zipfile.ZipFile(str(tmp_path / "model.pt"), "w") as file:
        file.writestr("archive/data/0", b"x" * 40_000_000)
    tracemalloc.start()
    try:
        assert problems(tmp_path) == ""
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_globs_links_and_absent_paths(tmp_path):
    write(tmp_path, {**under("step-1", distributed()), "other/model.pt": b""})
    (tmp_path / "step-1" / "loop").symlink_to(tmp_path / "step-1")
    (tmp_path / "last").symlink_to("step-1")
    assert problems(tmp_path / "step-*") == ""
    names = [os.path.basename(each["path"]) for each in verify(str(tmp_path))["checkpoints"]]
    assert names == ["model.pt", "step-1"]
    assert not verify(str(tmp_path / "nowhere"))["exists"]
    (tmp_path / "latest").symlink_to("step-2")
    assert "latest links to nothing" in problems(tmp_path)


@pytest.mark.parametrize("layout", ["deepspeed", "megatron"])
def test_a_pointer_alone_answers_for_the_checkpoint_that_it_names(tmp_path, layout):
    pointer, *_, last = sorted(LAYOUTS[layout], key=lambda name: "/" in name)
    write(tmp_path, LAYOUTS[layout])
    assert problems(tmp_path / pointer) == ""
    assert len(verify(str(tmp_path))["checkpoints"]) == 2
    write(tmp_path, {last: b""})
    assert "is empty" in problems(tmp_path / pointer)


def test_a_pointer_is_followed_out_of_the_folder(tmp_path):
    write(tmp_path, {"run/latest": "../saved", "saved/model.pt": archive()[:50]})
    assert "model.pt is cut short" in problems(tmp_path / "run")


def test_a_copy_called_latest_has_its_checksums_read(tmp_path):
    write(tmp_path, {"latest": archive().replace(b"weights", b"weighty", 1)})
    assert "Bad CRC-32" in problems(tmp_path)


def test_shards_that_a_glob_names_are_judged_with_their_index(tmp_path):
    write(tmp_path, LAYOUTS["safetensors"])
    assert problems(tmp_path / "*.safetensors") == ""
    write(tmp_path, {INDEX["b"]: safetensors("c")})
    assert "lacks b" in problems(tmp_path / "*.safetensors")


def step(folder, number):
    files = {
        "model.pt": archive(),
        f"optimizer-{number}.pt": archive(),
        "rng/rank0.npy": "x",
        "rng/rank1.npy": "x",
        "meta.json": "{}",
    }
    return under(folder.format(number), files)


@pytest.mark.parametrize(
    "folder", ["step-{}", "{}", "epoch={0}-step={0}0", "global_step{}", "ckpt_{:06}", "ep1-ba{}"]
)
@pytest.mark.parametrize("steps", [(1, 2), (9, 10, 11)])
def test_a_steps_folder_that_lacks_what_its_siblings_have_is_broken(tmp_path, folder, steps):
    files = {name: data for number in steps for name, data in step(folder, number).items()}
    assert problems(write(tmp_path / "whole", files)) == ""
    for index, lost in enumerate(files):
        root = write(tmp_path / f"lost{index}", {k: v for k, v in files.items() if k != lost})
        own, _, name = lost.partition("/")
        for path in [root, root / "*"] + [root / own] * (folder != "{}"):
            assert problems(path).startswith(f"{name} is missing, unlike in "), (lost, path)
            assert problems(path).count("missing") == 1


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("rng/rank1.npy", "", "rng/rank1.npy is empty"),
        ("meta.json", '{"step', "meta.json is not valid JSON"),
        ("more.npz", archive()[:50], "more.npz is cut short"),
        ("done", "", ""),
        ("model.pt.tmp", "x", ""),
    ],
)
def test_a_steps_other_files_must_not_be_cut_short(tmp_path, name, data, problem):
    for number in (1, 2):
        write(tmp_path, step("step-{}", number))
        write(tmp_path / f"step-{number}", {"more.npz": archive(), "done": ""})
    write(tmp_path / "step-2", {name: data})
    assert problems(tmp_path).partition(":")[0] == problem


def test_the_newest_of_the_steps_in_one_folder_needs_what_all_the_others_have(tmp_path):
    names = ["model_100.pt", "model_200.pt", "model_300.pt", "optim_200.pt"]
    assert problems(write(tmp_path, dict.fromkeys(names, archive()))) == ""
    assert "optim_300.pt is missing" in problems(write(tmp_path, {"optim_100.pt": archive()}))


@pytest.mark.parametrize(("saved", "whole"), [({"last_epoch": 3}, True), ({"weight": 1}, False)])
def test_a_registered_object_stands_for_accelerates_scheduler_only_if_it_is_one(
    tmp_path, saved, whole
):
    files = {
        "model.safetensors": safetensors("a"),
        "optimizer.bin": archive({"param_groups": [{"initial_lr": 0.1}]}),
        "random_states_0.pkl": archive(),
        "custom_checkpoint_0.pkl": archive(saved),
    }
    assert problems(write(tmp_path, files)).startswith("scheduler.bin is missing") != whole


def test_an_empty_step_folder_and_two_that_lack_the_same_are_broken(tmp_path):
    files = {name: data for number in (1, 2, 3) for name, data in step("step-{}", number).items()}
    write(tmp_path / "a", {k: v for k, v in files.items() if k.endswith("1.pt") or "opt" not in k})
    assert problems(tmp_path / "a").count("is missing, unlike in step-1") == 2
    (write(tmp_path / "b", files) / "step-4").mkdir()
    assert "meta.json, model.pt, optimizer-4.pt and 2 more are missing" in problems(tmp_path / "b")


@pytest.mark.parametrize(
    "files",
    [
        {"rank0/model.pt": archive(), "rank0/meta.json": "{}", "rank1/model.pt": archive()},
        {
            "step-1/0/model.pt": archive(),
            "step-1/0/meta.json": "{}",
            "step-1/1/model.pt": archive(),
        },
        {"lr1e-3/a.pt": archive(), "lr1e-3/b.pt": archive(), "lr1e-4/a.pt": archive()},
        {"w1-step5/a.pt": archive(), "w1-step5/b.pt": archive(), "w2-step5/a.pt": archive()},
        {"seed1/a.pt": archive(), "seed1/b.pt": archive(), "seed2/a.pt": archive()},
        {"model-7b/a.pt": archive(), "model-7b/b.pt": archive(), "model-13b/a.pt": archive()},
        {"a.pt": archive(), "samples/epoch1/1.txt": "", "samples/epoch2/other.txt": ""},
        {
            **step("step-{}", 1),
            **step("step-{}", 2),
            "step-1/best.pt": archive(),
            "step-2/a.log": "",
        },
        {
            **step("s{}", 1),
            **step("s{}", 2),
            **step("s{}", 3),
            "s3/export.safetensors": safetensors(),
        },
        {**under("step-1", distributed()), **under("step-2", distributed([(0, 4)]))},
        {"step-0/model.pt": archive(), "step-5/model.pt": archive(), "step-5/optim.pt": archive()},
        {**step("11/step-{}", 1), **step("11/step-{}", 2), **step("12/step-{}", 1)},
        {"checkpoint-1/model.pt": archive(), "checkpoint-1/trainer_state.json": '{"step": 1}'},
    ],
)
def test_folders_that_may_differ_are_whole(tmp_path, files):
    assert problems(write(tmp_path, files)) == ""


def trainer(**arguments):
    state = Namespace(num_processes=2)
    return {
        "model.safetensors": safetensors("a"),
        "training_args.bin": archive(Namespace(distributed_state=state, **arguments)),
        "trainer_state.json": '{"best_metric": null, "global_step": 5}',
    }


RANDOM = {f"rng_state_{rank}.pth": archive() for rank in (0, 1)}
FSDP = {**under("pytorch_model_fsdp_0", distributed()), **under("optimizer_0", distributed())}
ZERO = {name.replace("step5", "global_step5"): d for name, d in LAYOUTS["deepspeed"].items()}


@pytest.mark.parametrize(
    "files",
    [
        trainer(save_only_model=True),
        {**trainer(), **RANDOM, **ZERO, "latest": "global_step5"},
        {**trainer(), **RANDOM, **FSDP, "scheduler.pt": archive()},
    ],
)
def test_the_trainers_other_ways_to_save_are_one_checkpoint_each(tmp_path, files):
    folder = write(tmp_path / "checkpoint-5", files)
    assert verify(str(tmp_path))["checkpoints"] == [
        {"path": str(folder), "layout": "trainer", "problem": None}
    ]
    spare = ["training_args.bin"] + ["model.safetensors"] * (len(files) > 3)
    for name in set(files) - set(spare):
        (folder / name).unlink()
        assert problems(tmp_path), name
        write(folder, files)


def test_covering_agrees_with_counting_every_cell():
    chance = random.Random(0)
    verdicts = set()
    for _ in range(2000):
        size = (chance.randint(1, 3), chance.randint(1, 2))
        chunks = {
            (tuple(chance.randrange(n) for n in size), tuple(chance.randint(1, n) for n in size))
            for _ in range(chance.randint(1, 3))
        }
        cells = [
            cell
            for offsets, sizes in chunks
            for cell in itertools.product(
                *(range(offsets[d], offsets[d] + sizes[d]) for d in (0, 1))
            )
        ]
        expected = sorted(cells) == list(itertools.product(*map(range, size)))
        assert covers(size, chunks) == expected
        verdicts.add(expected)
    assert verdicts == {True, False}
