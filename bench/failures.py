"""A pytest plug-in that lists failed tests in the saved run. pytest-benchmark keeps the time of a wrong answer."""


def pytest_benchmark_update_json(config, output_json):
    stats = config.pluginmanager.get_plugin("terminalreporter").stats
    output_json["failed"] = [
        each.nodeid for outcome in ("failed", "error") for each in stats.get(outcome, [])
    ]
