import json

import pytest
from PIL import Image

from tfthroughput import demo


def test_the_demo_trains_three_ways_and_says_how_to_look(tmp_path, capsys):
    for number in range(5):
        Image.new("RGB", (600, 450), (number, 0, 0)).save(tmp_path / f"{number}.jpg")
    result = demo.run(tmp_path, tmp_path / "my logs")
    output = capsys.readouterr().out
    assert f"Speed-up: {result['speed_up']:.1f}x" in output
    assert f"tensorboard --logdir '{tmp_path}/my logs'" in output
    assert result["plain"]["converter"] is None
    saved = json.loads(next((tmp_path / "my logs/converted").rglob("report.json")).read_text())
    assert saved["converter"]["strategy"] == "rewritten"
    assert saved["reuse_hit_rate"] is None and result["reused"]["reuse_hit_rate"] > 0.8


def test_it_makes_its_own_photos(tmp_path):
    demo.photos.make(tmp_path, 4)
    assert demo.photos.find(tmp_path)[1] == [0, 0, 1, 1]


def test_a_folder_that_will_not_do_gets_a_clear_message(tmp_path):
    with pytest.raises(demo.DemoError, match="There is no folder"):
        demo.run(tmp_path / "missing", None)
    with pytest.raises(demo.DemoError, match="has no images"):
        demo.run(tmp_path, None)
    Image.effect_noise((200, 200), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    with pytest.raises(demo.DemoError, match=r"cut\.jpg' cannot be read"):
        demo.run(tmp_path, None)
