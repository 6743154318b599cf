"""Sources that rewind a random stream to draw the same numbers twice. Each yields both draws."""

import contextlib
import os
import random
import time
import warnings

import numpy as np
import pytest

from tfthroughput import Loader, explain
from tfthroughput._util.notices import ConverterWarning

COUNT = 24
pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def augment(rng):
    time.sleep(0.004)
    return rng.random()


def load(sample):
    time.sleep(0.004)
    return int(sample)


def restore(rng, state):
    rng.set_state(state)


def by_set_state():
    rng = np.random.RandomState(0)
    for _ in range(COUNT):
        state = rng.get_state()
        image = augment(rng)
        rng.set_state(state)
        yield image, augment(rng)


def by_bit_generator():
    rng = np.random.default_rng(0)
    for _ in range(COUNT):
        state = rng.bit_generator.state
        image = augment(rng)
        rng.bit_generator.state = state
        yield image, augment(rng)


def by_a_helper():
    rng = np.random.RandomState(0)
    for _ in range(COUNT):
        state = rng.get_state()
        image = augment(rng)
        restore(rng, state)
        yield image, augment(rng)


def for_each_frame():
    rng = random.Random(0)
    for _ in range(COUNT):
        state, frames = rng.getstate(), []
        for _ in range(2):
            rng.setstate(state)
            frames.append(augment(rng))
        yield tuple(frames)


def over_two_loops():
    rng = np.random.RandomState(0)
    for _ in range(COUNT):
        state, images, masks = rng.get_state(), [], []
        for _ in range(2):
            images.append(augment(rng))
        rng.set_state(state)
        for _ in range(2):
            masks.append(augment(rng))
        yield sum(images), sum(masks)


class Indexed:
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        state = self.rng.get_state()
        image = augment(self.rng)
        self.rng.set_state(state)
        return image, augment(self.rng)


class GivenTheState(Indexed):
    def transform(self, state):
        self.rng.set_state(state)
        turn = augment(self.rng)
        return turn + augment(self.rng)

    def __getitem__(self, index):
        state = self.rng.get_state()
        return self.transform(state), self.transform(state)


def shuffled_in_unison():
    images, labels = np.arange(COUNT), np.arange(COUNT)
    for at in range(COUNT):
        if at == 0:
            state = np.random.get_state()
            np.random.shuffle(images)
            np.random.set_state(state)
            print("Shuffling the labels")
            np.random.shuffle(labels)
        yield load(images[at]), labels[at]


def shuffled_by_one_seed():
    images, labels, rng = list(range(COUNT)), list(range(COUNT)), random.Random()
    for at in range(COUNT):
        if at == 0:
            rng.seed(7)
            rng.shuffle(images)
            rng.seed(7)
            rng.shuffle(labels)
        yield load(images[at]), labels[at]


def shuffled_through_a_helper():
    images, labels, rng = np.arange(COUNT), np.arange(COUNT), np.random.RandomState(0)
    for at in range(COUNT):
        if at == 0:
            state = rng.get_state()
            rng.shuffle(images)
            restore(rng, state)
            rng.shuffle(labels)
        yield load(images[at]), labels[at]


def in_the_tail():
    rng, total = np.random.RandomState(0), 0
    for at in range(COUNT):
        total += load(at)
        state = rng.get_state()
        image = rng.normal(total)
        rng.set_state(state)
        yield image, rng.normal(total)


def when_a_batch_is_full():
    images, labels = [], []
    for at in range(4 * COUNT):
        images.append(load(at))
        labels.append(at)
        if len(images) == 4:
            seed = np.random.randint(1000)
            np.random.seed(seed)
            np.random.shuffle(images)
            np.random.seed(seed)
            np.random.shuffle(labels)
            yield tuple(images), tuple(labels)
            images, labels = [], []


def test_a_batch_is_shuffled_by_one_seed_twice_in_parallel():
    with Loader(when_a_batch_is_full(), workers=2) as loader:
        images, labels = zip(*loader, strict=True)
    assert images == labels
    assert any(list(batch) != sorted(batch) for batch in images)


def by_seeding_twice():
    for at in range(COUNT):
        seed, image, mask = np.random.randint(1 << 30), load(at), load(at)
        np.random.seed(seed); image = augment(np.random) + 0 * image; np.random.seed(seed)  # fmt: skip  # noqa: E501, E702
        yield image, augment(np.random) + 0 * mask


def by_twins():
    one, other = np.random.default_rng(1), np.random.default_rng(1)
    for _ in range(COUNT):
        yield augment(one), augment(other)


@pytest.mark.parametrize(
    "source",
    [
        by_seeding_twice,
        by_twins,
        by_set_state,
        by_bit_generator,
        for_each_frame,
        over_two_loops,
        Indexed,
        GivenTheState,
        shuffled_in_unison,
        shuffled_by_one_seed,
        shuffled_through_a_helper,
        in_the_tail,
    ],
)
def test_both_draws_are_the_same_and_the_source_stays_parallel(source):
    with Loader(source(), workers=2) as loader:
        images, masks = zip(*loader, strict=True)
    assert images == masks
    assert len(set(images)) == COUNT
    assert list(images) != sorted(images) or source is in_the_tail


def test_a_helper_that_rewinds_between_two_payloads_makes_the_source_serial():
    with pytest.warns(ConverterWarning, match="`rng`"), Loader(by_a_helper(), workers=2) as loader:
        images, masks = zip(*loader, strict=True)
    assert images == masks
    assert len(set(images)) == COUNT


def augmented(rng):
    for _ in range(COUNT):
        yield augment(rng)


def chosen(seed, load):
    rng = np.random.RandomState(seed)
    for _ in range(COUNT):
        yield load(rng.randint(1 << 30))


def zipped():
    return zip(augmented(random.Random(1)), augmented(random.Random(1)), strict=True)


def zipped_with_labels():
    def labels():
        rng = np.random.RandomState(1)
        for _ in range(COUNT):
            yield rng.randint(1 << 30)

    for image, label in zip(chosen(1, load), labels(), strict=True):
        yield image + 0, label


def shuffled_and_zipped():
    def images():
        rng = np.random.RandomState(1)
        for at in rng.permutation(COUNT): yield at + augment(rng)  # fmt: skip  # noqa: E701

    for image, mask in zip(images(), images(), strict=True):
        yield image + 0, mask


def by_next():
    def slow():
        rng = np.random.default_rng(1)
        for _ in rng.permutation(COUNT):
            time.sleep(0.03)
            yield augment(rng)

    images, masks = slow(), slow()
    for _ in range(COUNT):
        yield next(images), next(masks)


class Augmenter:
    def __init__(self, rng):
        self.rng = rng

    def mark(self):
        self.marked = self.rng.get_state()

    def go_back(self):
        self.rng.set_state(self.marked)

    def randomize(self, seed):
        self.rng = np.random.RandomState(seed)


def by_methods(shared=False):
    augmenter = Augmenter(np.random if shared else np.random.RandomState(0))
    for _ in range(COUNT):
        augmenter.mark()
        image = augment(augmenter.rng)
        augmenter.go_back()
        yield image, augment(augmenter.rng)


def by_methods_on_the_shared_stream():
    return by_methods(shared=True)


def by_a_new_generator():
    augmenter = Augmenter(None)
    for _ in range(COUNT):
        seed = np.random.randint(1 << 30)
        augmenter.randomize(seed)
        image = augment(augmenter.rng)
        augmenter.randomize(seed)
        yield image, augment(augmenter.rng)


def all_on_one_line():
    a = Augmenter(np.random.RandomState(0))
    for _ in range(COUNT):
        a.at = a.rng.get_state(); x = augment(a.rng); a.rng.set_state(a.at); yield x, augment(a.rng)  # fmt: skip  # noqa: E501, E702


@contextlib.contextmanager
def state_kept():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


def by_a_context_manager():
    images, labels = [], []
    for at in range(4 * COUNT):
        images.append(load(at))
        labels.append(at)
        if len(images) == 4:
            with state_kept():
                np.random.shuffle(images)
            np.random.shuffle(labels)
            yield tuple(images), tuple(labels)
            images, labels = [], []


@pytest.mark.parametrize(
    "source",
    [
        zipped,
        zipped_with_labels,
        shuffled_and_zipped,
        all_on_one_line,
        by_next,
        by_methods,
        by_methods_on_the_shared_stream,
        by_a_new_generator,
        by_a_context_manager,
    ],
)
def test_draws_stay_paired_however_they_are_repeated(source):
    warnings.simplefilter("ignore", ConverterWarning)
    with Loader(source(), workers=2) as loader:
        images, masks = zip(*loader, strict=True)
    assert images == masks
    assert len(set(images)) == COUNT


def test_the_line_that_would_come_unpaired_is_named():
    plan = str(explain(zipped_with_labels()))
    assert "repeats random draws" in plan
    assert "yield rng.randint(1 << 30)" in plan


@pytest.mark.parametrize("frames", [2, 6])
def test_a_seed_for_each_clip_leaves_the_loop_parallel(frames):
    def clips():
        for _ in range(COUNT // frames):
            seed = np.random.randint(1 << 30)
            for _ in range(frames):
                np.random.seed(seed)
                yield augment(np.random)

    with Loader(clips(), workers=2) as loader:
        draws = np.reshape(list(loader), (-1, frames))
    assert (draws == draws[:, :1]).all() and len(set(draws[:, 0])) == len(draws)


def test_generators_that_only_have_one_seed_stay_parallel():
    def shuffled_and_augmented():
        order, noise = np.random.RandomState(0), np.random.RandomState(0)
        for at in order.permutation(COUNT):
            yield load(at), noise.random()

    with Loader(shuffled_and_augmented(), workers=2) as loader:
        assert sorted(at for at, _ in loader) == list(range(COUNT))


def test_a_pytorch_generator_that_is_seeded_twice():
    torch = pytest.importorskip("torch")

    def pairs():
        rng = torch.Generator()
        for _ in range(COUNT):
            seed = random.randrange(1 << 30)
            rng.manual_seed(seed)
            image = torch.rand(1, generator=rng).item() + load(0)
            rng.manual_seed(seed)
            yield image, torch.rand(1, generator=rng).item()

    with Loader(pairs(), workers=2) as loader:
        images, masks = zip(*loader, strict=True)
    assert images == masks
    assert len(set(images)) == COUNT


def test_a_seed_for_each_epoch_leaves_the_loop_parallel():
    def epochs():
        rng = random.Random()
        while True:
            rng.seed(0)
            for _ in range(COUNT):
                yield augment(rng)

    assert explain(epochs()).strategy == "rewritten"


def noisy(value):
    time.sleep(0.003)
    return value + random.random()


def seeded_apart():
    for number in range(30):
        np.random.seed(number)
        image = np.full(2, float(load(number)))
        random.seed(number)
        yield noisy(image) + np.random.rand()


def seeded_for_each_of_a_pair():
    for number in range(30):
        np.random.seed(number)
        image, mask = np.random.rand(2) * load(number), np.random.rand(2)
        random.seed(number)
        image = noisy(image)
        random.seed(number)
        mask = noisy(mask)
        yield image * mask + np.random.rand()


def seed_both(number):
    np.random.seed(number)
    random.seed(number)


def drawing_after_a_running_total():
    total = 0.0
    for number in range(30):
        seed_both(number)
        value = noisy(load(number)) + np.random.rand()
        total += value
        yield total + random.random() + np.random.rand()


def drawing_patches():
    for number in range(30):
        np.random.seed(number)
        value = load(number) + np.random.rand()
        random.seed(number)
        for _ in range(2):
            yield value + np.random.rand() + random.random()


class CountingAfterItSeeds:
    calls = 0

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if index == 30:
            raise IndexError
        np.random.seed(index)
        image = np.random.rand(2) * load(index)
        self.calls += 1
        random.seed(index)
        return image + np.random.rand()


@pytest.mark.parametrize(
    "source",
    [
        seeded_apart,
        seeded_for_each_of_a_pair,
        drawing_after_a_running_total,
        drawing_patches,
        CountingAfterItSeeds,
    ],
)
def test_a_samples_own_seed_lasts_across_the_cursors_lines(source):
    assert np.array_equal(list(Loader(source(), workers=2)), list(source()))


@contextlib.contextmanager
def seeded_for_a_moment(seed):
    states = np.random.get_state(), random.getstate()
    seed_both(seed)
    yield
    np.random.set_state(states[0])
    random.setstate(states[1])


def reproducible_indices():
    for step in range(30):
        with seeded_for_a_moment(step):
            index = np.random.randint(100) + random.randrange(100)
        yield index


def test_a_stream_that_a_sampler_seeds_and_puts_back_gives_each_payload_new_draws():
    def batches():
        for index in reproducible_indices():
            yield load(index), np.random.rand(), random.random()

    indices, *columns = zip(*Loader(batches(), workers=2, seed=1), strict=True)
    assert list(indices) == list(reproducible_indices())
    assert [len(set(column)) for column in columns] == [30, 30]


@pytest.mark.parametrize("seed", range(4))
def test_the_transforms_of_one_seeded_compose_are_not_taken_for_a_pair(seed):
    library = pytest.importorskip("albumentations")
    steps = library.Compose([library.Resize(20, 24, p=0.5), library.Rotate(p=0.8)], seed=seed)

    def images():
        for number in range(COUNT):
            yield steps(image=np.full((30, 30, 3), load(number), "u1"))["image"].max()

    assert list(Loader(images(), workers=2)) == list(range(COUNT))


def test_two_composes_with_one_seed_stay_a_pair_in_zipped_generators():
    library = pytest.importorskip("albumentations")

    def crops(steps):
        for number in range(COUNT):
            load(number)
            yield int(steps(image=np.arange(10000.0, dtype="f").reshape(100, 100))["image"][0, 0])

    def pairs(ones, others):
        yield from zip(crops(ones), crops(others), strict=True)

    both = (library.Compose([library.RandomCrop(2, 2)], seed=3) for _ in range(2))
    with pytest.warns(ConverterWarning, match="repeats random draws"):
        ones, others = zip(*Loader(pairs(*both), workers=2), strict=True)
    assert ones == others and len(set(ones)) > COUNT / 2


def seeded_between_a_save_and_a_restore():
    for number in range(30):
        state = np.random.get_state()
        np.random.seed(number)
        sample = load(number), np.random.rand(), os.getpid()
        np.random.set_state(state)
        yield sample


def test_a_sample_that_is_seeded_between_a_save_and_a_restore_keeps_its_draws_in_parallel():
    _, draws, pids = zip(*Loader(seeded_between_a_save_and_a_restore(), workers=2), strict=True)
    assert list(draws) == [np.random.RandomState(number).rand() for number in range(30)]
    assert len(set(pids)) > 1


def restored_after_the_yield():
    for number in range(24):
        jitter = np.random.rand()
        state = np.random.get_state()
        np.random.seed(number)
        yield load(number), np.random.rand(), jitter
        np.random.set_state(state)


def test_a_stream_that_is_restored_after_the_yield_goes_on_to_new_draws():
    with Loader(restored_after_the_yield, workers=2, seed=1) as loader:
        _, own, jitters = zip(*(sample for _ in range(2) for sample in loader), strict=True)
    assert list(own) == [np.random.RandomState(number).rand() for number in range(24)] * 2
    assert len(set(jitters)) == 48


def saved_before_the_yield():
    state = np.random.RandomState(1).get_state()
    for number in range(COUNT):
        np.random.set_state(state)
        draw = np.random.rand()
        state = np.random.get_state()
        yield load(number), draw


def saved_after_the_yield():
    state = np.random.RandomState(1).get_state()
    for number in range(COUNT):
        np.random.set_state(state)
        yield load(number), np.random.rand()
        state = np.random.get_state()


@pytest.mark.parametrize("source", [saved_before_the_yield, saved_after_the_yield])
def test_a_state_that_is_carried_from_turn_to_turn_moves_on(source):
    warnings.simplefilter("ignore", ConverterWarning)  # It may have to run in one piece.
    draws = [draw for _, draw in Loader(source(), workers=2)]
    assert draws == np.random.RandomState(1).rand(COUNT).tolist()
