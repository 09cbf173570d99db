import argparse
from datetime import date

import pytest

from utils.cli import InputError
from utils.tables import Table
from utils.times import HOUR, compute_elapsed_hours, join_date_and_time, parse_time_format, read_times


def make_table(*cells):
    return Table("t.csv", {"x": list(cells), "patient_id": ["p"] * len(cells)}, range(2, 2 + len(cells)))


def parse_hours(*cells, time_format=None):
    ms = read_times(make_table(*cells), "x", time_format).ms
    return (ms / HOUR - date(2020, 4, 3).toordinal() * 24).tolist()


@pytest.mark.parametrize(
    "text",
    ["2020-04-03 14:30", "2020-04-03T14:30:00.000", "2020/4/3 2:30 PM", "3 April 2020 14:30", "Apr 3, 2020, 2:30 p.m."]
    + ["03-Apr-20 14:30", "20200403143000", "20200403T1430", "2020-04-03T16:30+02:00", "2020-04-03 14:30Z"]
    + ["2020-04-03 09:00:00 -0530", "Friday, April 3, 2020 14:30", "03APR2020:14:30:00", "03APR20:14:30"]
    + ["03-APR-20 02.30.00.000000 PM", "2020-04-03 1430", "2020-04-03 14:30:00 +0000 UTC", "3rd Apr 2020 at 14h30"]
    + ["Apr  3 2020  2:30:00:000PM", "03 Apr 2020 14:30:00:000"],
)
def test_timestamp_formats(text):
    assert parse_hours(text) == [14.5]


def test_day_and_month_order():
    assert parse_hours("14/03/2020", "03/04/2020")[1] == 0
    assert parse_hours("3/14/20", "4/3/20")[1] == 0
    assert parse_hours("03.04.2020", time_format="day-first") == parse_hours("20200403") == [0]
    assert parse_hours("43924.5", time_format="serial") == [12]
    assert parse_hours("03/14/2020 0830", "04/03/2020 830")[1] == 8.5
    assert (
        parse_hours("20/04/03 08:00", time_format="year-first")
        == parse_hours("03/04/20 08:00", time_format="day-first")
        == [8]
    )
    assert parse_hours("3 Apr 2020 12:30 AM", "2 Apr 2020 24:00") == [0.5, 0]


def test_strptime_pattern_applies_to_matching_cells():
    assert parse_hours("Fri Apr 3 14:30:00 2020", "2020-04-03 01:00", time_format="%a %b %d %H:%M:%S %Y") == [14.5, 1]
    assert read_times(make_table("200403"), "x", parse_time_format("%y%m%d")).date_only.tolist() == [True]
    for invalid in ("dayfirst", "%d/%m", "%Y-%m-%d %I:%M", "%d %d %Q"):
        with pytest.raises(argparse.ArgumentTypeError):
            parse_time_format(invalid)


def test_midnights_are_dates_where_over_a_fifth_of_the_times(capsys):
    others = [f"2020-03-14 0{hour}:00" for hour in range(1, 5)]
    assert not read_times(make_table("2020-03-14 00:00:00", *others), "x").date_only.any()
    assert read_times(make_table("2020-03-14 00:00:00", *others[1:]), "x").date_only.tolist() == [
        True,
        False,
        False,
        False,
    ]
    assert read_times(make_table("2020-03-14T00:00:00+01:00", "20200314000000Z"), "x").date_only.all()
    assert "1 of 4 times are at 00:00" in capsys.readouterr().out


@pytest.mark.parametrize("cells", [("21988", "21989", "21991"), ("0", "1", "3")])
def test_numbers_need_a_unit(cells):
    with pytest.raises(InputError, match="without a unit"):
        read_times(make_table(*cells), "x")
    for unit, expected in (("days", [0, 24, 72]), ("hours", [0, 1, 3])):
        assert compute_elapsed_hours(["p"] * 3, read_times(make_table(*cells), "x", unit)).tolist() == expected


@pytest.mark.parametrize(
    "cells, message",
    [
        (["03/04/2020"], "--time-format day-first"),
        (["14/03/2020", "03/14/2020"], "month first"),
        (["43904.35"], "serial for spreadsheet dates"),
        (["12", "2020-03-14"], "do not mix"),
        (["2020-03-14 10:00+01:00", "2020-03-14 11:00"], "no UTC offset"),
        (["", "12.5", "30"], "line 3: .*without a unit"),
        (["20/03/14 08:00", "20/03/15 06:00"], "--time-format day-first or year-first"),
        (["14.03.20"], "--time-format day-first or year-first"),
        (["2020-03-14", "9999-12-31"], "line 3: .*placeholder"),
        (["1900-01-01 00:00:00"], "placeholder"),
        (["Mar 14 08:10:00"], "strptime"),
        (["2020-03-14 14:00 AM"], "time of day"),
        (["March 2020"], "not a date"),
        (["2020-02-30"], "not a date"),
        (["2020-03-14 10:00 EST"], "not a date"),
        (["2020-03-14 25:00"], "time of day"),
    ],
)
def test_ambiguous_or_invalid_times_are_rejected(cells, message):
    with pytest.raises(InputError, match=message):
        parse_hours(*cells)


def test_a_date_without_a_time_is_not_ordered_within_its_day():
    times = read_times(make_table("2020-03-13 12:00", "2020-03-14", "2020-03-14 08:00", "2020-03-14 09:00"), "x")
    assert compute_elapsed_hours(["a", "a", "a", "b"], times).tolist() == [0, 12, 12, 0]


@pytest.mark.parametrize(
    "clock, day_count, is_date", [("23:59:59", 2, True), ("12:00", 6, True), ("23:59", 1, False), ("12:00", 4, False)]
)
def test_a_constant_time_of_day_is_a_date(clock, day_count, is_date):
    times = read_times(make_table(*(f"2020-03-1{day} {clock}" for day in range(day_count))), "x")
    assert times.date_only.tolist() == [is_date] * day_count


@pytest.mark.parametrize(
    "day, clocks, expected",
    [
        ("2020-04-03", ["08:30", "2:30 PM", ""], [8.5, 14.5, 0]),
        ("2020-04-03 00:00:00", ["08:30:00", "14:30:00"], [8.5, 14.5]),
        ("20200403", ["830", "1430"], [8.5, 14.5]),
        ("20200403", ["3000", "143000", "83000.0"], [0.5, 14.5, 8.5]),
        ("1999-01-01", ["2020-04-03 08:30"], [8.5]),
    ],
)
def test_date_and_time_columns_are_joined(day, clocks, expected):
    table = Table("t.csv", {"date": [day] * len(clocks), "time": clocks}, range(len(clocks)))
    assert parse_hours(*join_date_and_time(table, None)["time"]) == expected


def test_numeric_offsets_are_not_joined_to_a_date_column():
    table = Table("t.csv", {"date": ["2020-04-03"] * 2, "time": ["120", "240"]}, [2, 3])
    with pytest.raises(InputError, match="without a unit"):
        read_times(join_date_and_time(table, None))
