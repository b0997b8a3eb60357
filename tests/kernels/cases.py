import fastpart as fp
from fastpart.keys import order_keys
from fastpart.partitioners import SCHEMES

# Every kernel that walks strings, as a function of one column.
TEXT_RULES = {name: make(200).assign for name, make in SCHEMES.items()} | {
    "xxhash64": fp.hashes.spark_xxhash64,
    "range": fp.RangePartitioner(["abc", "abcdefghijk", "m"], order="sql").assign,
    "range in UTF-16": fp.RangePartitioner(["abc", "m", "\uff5e"]).assign,
    "order": lambda column: order_keys(column).to_numpy(zero_copy_only=False),
}
