"""Samplers by the names and flags of the command line."""

from scalegnn.errors import OptionError
from scalegnn.options import DEFAULT_BATCH_SIZE, SamplerOptions, default_fanout
from scalegnn.sampling.full import Full
from scalegnn.sampling.neighbor import Neighbor
from scalegnn.sampling.protocol import Sampler


def build_sampler(options: SamplerOptions, depth: int) -> Sampler:
    if options.sampler == "full":
        if options.fanout or options.batch_size:
            raise OptionError("The full sampler takes no fan-outs or batch size. Leave them out.")
        return Full()
    return Neighbor(options.fanout or default_fanout(depth), batch_size=options.batch_size or DEFAULT_BATCH_SIZE)
