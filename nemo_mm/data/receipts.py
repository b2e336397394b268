"""Draw the tutorial's data: receipts, with what is to be read from each as JSON."""

import csv
import datetime
import json
import os
import random
import shutil
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nemo_mm.errors import UserError

QUESTION = "Read this receipt into JSON with the keys shop, date, total and paid_by."
SPLITS = {"train": 64, "validation": 16, "test": 32}
_SIDE, _PAPER, _MARGIN = 512, (360, 460), 24
_NAMES = (
    *("Maple", "Harbour", "Sunny", "Corner", "Golden", "River", "Cedar", "North", "Village"),
    *("Garden", "Station", "Willow", "Hilltop", "Silver", "Meadow", "Central", "Orchard", "Park"),
)
_TRADES = ("Market", "Bakery", "Grocer", "Deli", "Kiosk", "Foods", "Store", "Cafe", "Pantry")
_GOODS = (
    *("Bread", "Milk", "Apples", "Coffee", "Cheese", "Rice", "Butter", "Tea", "Honey", "Eggs"),
    *("Pasta", "Soap", "Juice", "Olives", "Yogurt", "Flour"),
)


def write_receipts(folder: Path) -> None:
    """Write the images to `images`, and a CSV file for each split. They are always the same."""
    draft = folder.absolute().with_name(f".{folder.absolute().name}.{os.getpid()}.partial")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty. Name a new folder.")
        _fill(draft)
        draft.replace(folder.absolute())
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}. Name another folder.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fill(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    for split, count in SPLITS.items():
        rng = random.Random(split)
        with (folder / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", "question", "answer"])
            for number in range(count):
                image, fields = _receipt(rng)
                image.save(folder / (name := f"images/{split}_{number}.jpg"), quality=90)
                table.writerow([name, QUESTION, json.dumps(fields)])


def _receipt(rng: random.Random) -> tuple[Image.Image, dict[str, Any]]:
    """The prices, the subtotal and the tax are there to be mistaken for the total."""
    cents = {name: rng.randrange(50, 2000) for name in rng.sample(_GOODS, rng.randint(2, 4))}
    subtotal = sum(cents.values())
    tax = round(subtotal * rng.choice((0.05, 0.08, 0.2)))
    day = datetime.date(2020, 1, 1) + datetime.timedelta(rng.randrange(2500))
    fields = {
        "shop": f"{rng.choice(_NAMES)} {rng.choice(_TRADES)}",
        "date": day.isoformat(),
        "total": _money(subtotal + tax),
        "paid_by": rng.choice(("card", "cash", "voucher")),
    }
    lines = [
        (f"No. {rng.randrange(1000, 9999)}", fields["date"]),
        None,
        *((name, _money(price)) for name, price in cents.items()),
        None,
        ("Subtotal", _money(subtotal)),
        ("Tax", _money(tax)),
        ("TOTAL", fields["total"]),
        None,
        ("Paid by", fields["paid_by"]),
    ]
    return _on_a_table(_printed(fields["shop"], lines, rng), rng), fields


def _money(cents: int) -> str:
    return f"{cents / 100:.2f}"


def _printed(shop: str, lines: list[tuple[str, str] | None], rng: random.Random) -> Image.Image:
    """Print each line's two texts at the left and the right margin. None is a rule."""
    paper = Image.new("RGBA", _PAPER, (255, rng.randint(248, 255), rng.randint(230, 255), 255))
    pen, ink = ImageDraw.Draw(paper), (rng.randrange(60),) * 3
    font, right, y = ImageFont.load_default(rng.randint(24, 28)), _PAPER[0] - _MARGIN, 80
    pen.text((_PAPER[0] / 2, 22), shop, ink, ImageFont.load_default(36), anchor="ma")
    for line in lines:
        if line:
            pen.text((_MARGIN, y), line[0], ink, font)
            pen.text((right, y), line[1], ink, font, anchor="ra")
        else:
            pen.line([(_MARGIN, y + 6), (right, y + 6)], ink)
        y += 35 if line else 14
    return paper


def _on_a_table(paper: Image.Image, rng: random.Random) -> Image.Image:
    table = Image.new("RGB", (_SIDE, _SIDE), tuple(rng.randint(60, 170) for _ in range(3)))
    paper = paper.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, expand=True)
    left, top = (rng.randint(0, _SIDE - length) for length in paper.size)
    table.paste(paper, (left, top), paper)
    return table
