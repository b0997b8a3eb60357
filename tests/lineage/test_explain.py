from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc

import fastpart as fp
from tests.lineage.pipelines import random_table

SOURCE = fp.Dataset.from_table(random_table(10), 1000)
FILTERED = SOURCE.filter(pc.field("v") > 0)


def test_a_drastic_coalesce_is_pointed_out_with_its_cure():
    assert FILTERED.coalesce(1).explain().splitlines() == [
        "Stage 0: 1 task",
        "  from_table: 1,000 partitions",
        "  filter(v > 0): 1,000 partitions",
        "  coalesce(1): 1 partition",
        "  -> result",
        "  ! Drastic coalesce: filter(v > 0) runs in 1 task, not 1,000.",
        "  ! repartition(1) keeps the 1,000 tasks, at the cost of a shuffle.",
    ]
    assert "Drastic" in FILTERED.coalesce(150).coalesce(20).coalesce(3).explain()


def test_other_ways_to_fewer_partitions_draw_no_warning():
    for dataset in (FILTERED.repartition(1), FILTERED.coalesce(200), FILTERED.repartition(100).coalesce(1)):
        assert "!" not in dataset.explain()


def test_stages_list_their_operations_and_parents():
    shared = FILTERED.repartition(4)
    stages = shared.sort_by_key("k", 1).join(shared, "s", 2).stages()
    assert [(stage.kind, stage.num_tasks, [each.id for each in stage.parents]) for stage in stages] == [
        ("shuffle", 1000, []),
        ("shuffle", 4, [0]),
        ("shuffle", 1, [1]),
        ("shuffle", 4, [0]),
        ("result", 2, [2, 3]),
    ]
    assert stages[0].operations == ["from_table", "filter(v > 0)"]


def test_names_stay_text_in_the_graph_and_the_terminal():
    name = "<b>&\x1b[31m"
    dataset = fp.Dataset.from_table(pa.table({name: [1]}), 2).partition_by(fp.HashPartitioner(3), name)
    assert "\x1b" not in dataset.explain()
    for shown in (dataset.explain(), dataset.stages()):
        texts = [each.text for each in ElementTree.fromstring(shown._repr_svg_()).iter() if each.text]
        assert r"-> shuffle by <b>&\x1b[31m" in texts and "Stage 1: 3 tasks, after stage 0" in texts
