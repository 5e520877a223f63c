"""`riffle8 info`."""

from riffle8.cli.console import JsonOption, print_json
from riffle8.tools.machine import describe_machine


def info(as_json: JsonOption = False) -> None:
    """Show this machine's devices, their FP8 dialect and backends, and why any is unavailable."""
    machine = describe_machine()
    if as_json:
        print_json(machine)
        return
    versions = machine["versions"].items()
    print(", ".join(f"{name} {version or 'not installed'}" for name, version in versions))
    for device in machine["devices"]:
        print(f"\n{device['device']}: {device['name']} ({device['arch']})")
        print(f"  FP8 products    {device['fp8'] or 'none; FP8 weights are widened'}")
        print(f"  INT8 products   {'yes' if device['int8'] else 'no'}")
        print(f"  default scheme  {device['scheme']}, in the {device['layout']} layout")
        tuned = "{entries}, in {file}".format(**device["tuning"])
        print(f"  tuned products  {tuned if device['tuning']['entries'] else 'none'}")
        for name, reason in device["backends"].items():
            print(f"  {name:<16}{'ready' if reason is None else f'unavailable: {reason}'}")
    core = machine["native_core"]  # the CPU is the last device
    print(f"  native core     {core['missing'] or '{isa}, threads: {threads}'.format(**core)}")
