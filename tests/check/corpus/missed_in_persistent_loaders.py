"""warning missed-data: keep their first copy"""

from common import join, numbers, prove, step, table, wrapped
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Halves(Dataset):
    """Each epoch is meant to have the other half of the rows."""

    rows, epoch = table(96), 0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.rows[index + 48 * (self.epoch % 2)]


join()
model, optimizer = wrapped()
data = Halves()
sampler = DistributedSampler(data, shuffle=False)
loader = DataLoader(data, 8, sampler=sampler, num_workers=1, persistent_workers=True)  # here
for data.epoch in range(2):
    for x, y in loader:
        step(model, optimizer, x, y)
        prove(rows=numbers(x))
