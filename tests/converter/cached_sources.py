"""The sources of `first-release-caches/`. Editing their code changes their caches' names."""


def from_file(path, count):
    with open(path) as file:
        for _ in range(count):
            yield int(file.readline())


def stepping(start, step):
    for number in range(4):
        yield start + step * number
