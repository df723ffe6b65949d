// Runs in the guest: throughput ROUNDS VIEW PLAIN. Prints, for each kind of work, how fast each round ran in
// the directory VIEW, as a share of its speed in PLAIN. All of it is cached, so no disk hides a mount's cost.
const fs = require("node:fs");

const [rounds, ...directories] = process.argv.slice(2);
const block = Buffer.alloc(4096, 1);

function eachBlock(path, call) {
  const fd = fs.openSync(path, fs.constants.O_RDWR | fs.constants.O_CREAT);
  for (let index = 0; index < 500; index++) call(fd, block, 0, block.length, index * block.length);
  fs.closeSync(fd);
}

const works = {
  "writes of 4 KiB": (directory) => eachBlock(`${directory}/blocks`, fs.writeSync),
  "reads of 4 KiB": (directory) => eachBlock(`${directory}/blocks`, fs.readSync),
  "making, reading and removing small files": (directory) => {
    for (let index = 0; index < 15; index++) {
      fs.writeFileSync(`${directory}/small`, block);
      fs.readFileSync(`${directory}/small`);
      fs.unlinkSync(`${directory}/small`);
    }
  },
};

function timeOf(work, directory) {
  const started = performance.now();
  work(directory);
  return performance.now() - started;
}

const ratios = {};
for (const [name, work] of Object.entries(works)) {
  for (const directory of directories) work(directory);
  ratios[name] = Array.from({ length: Number(rounds) }, (_, round) => {
    const times = [];
    for (const index of round % 2 ? [0, 1] : [1, 0]) times[index] = timeOf(work, directories[index]);
    return times[1] / times[0];
  });
}
console.log(JSON.stringify(ratios));
