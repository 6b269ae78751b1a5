"""Passes objects and buffers round a ring, reduces, and puts into a window, through mpi4py."""
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks = world.Get_rank(), world.Get_size()
left, right = (rank - 1) % ranks, (rank + 1) % ranks
assert ranks > 1


def numbers(owner, count):
    return array("q", range(owner, owner + count))


for count in (0, 1, 1000, 500000):
    received = world.sendrecv({"from": rank, "data": numbers(rank, count)}, right, source=left)
    assert received == {"from": left, "data": numbers(left, count)}

    buffer = numbers(-1, count)
    world.Sendrecv(numbers(rank, count), right, recvbuf=buffer, source=left)
    assert buffer == numbers(left, count)

assert world.allreduce(rank) == sum(range(ranks))
assert world.allgather(str(rank)) == [str(i) for i in range(ranks)]

memory = numbers(-1, 1000)
source = numbers(rank, 1000)
window = MPI.Win.Create(memory, comm=world)
window.Fence()
window.Put(source, right)
window.Fence()
window.Free()
assert memory == numbers(left, 1000)
