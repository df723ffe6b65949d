// Quota reads and scrapes, in a guest with project quotas. It is emulated, so only the ratios mean anything.
import { curl, filesystems, linesOf, QuotaNode } from "../test/quota/support/node.ts";
import { median, smoke } from "./support/figures.ts";

const files = smoke ? { few: 100, many: 300 } : { few: 1000, many: 100_000 };
const volumes = smoke ? { few: 2, many: 20 } : { few: 100, many: 1000 };
const rounds = smoke ? 1 : 7;

function report(what: string, ratio: number, target: string, seconds: number[]): void {
  const times = seconds.map((each) => `${(each * 1000).toFixed(1)} ms`).join(" / ");
  console.log(`${what.padEnd(52)} ${ratio.toFixed(2).padStart(8)}x  (${target}; ${times})`);
}

/** Seconds for `count` requests to each route. They take turns on one connection, so drift hits all alike. */
async function timeRequests(node: QuotaNode, routes: string[], count: number): Promise<number[][]> {
  const urls = routes.map((route) => `-o /dev/null 'http://x${route}' `).join("");
  const seconds = linesOf(await node.sh(`${curl} -f -w '%{time_total}\\n' ${urls.repeat(count)}`)).map(
    Number,
  );
  return routes.map((_, turn) => seconds.filter((_, at) => at % routes.length === turn));
}

/** Files that are made after tracking inherit the ID, which spares the emulator a tagging walk. */
async function trackedTree(node: QuotaNode, path: string, count: number): Promise<string> {
  await node.sh(`mkdir ${path}`);
  await node.track(path);
  const fill = `import os\nfor d in range(${count / 100}):\n os.mkdir(f"{d}")\n for f in range(100): os.mknod(f"{d}/{f}")`;
  await node.sh(`cd ${path}; python3 -S -c '${fill}'`);
  const [du, usage] = [await node.du(path), await node.usage(path)];
  if (usage.bytes !== du.bytes || usage.inodes !== du.inodes)
    throw new Error(`quota and du differ at ${path}`);
  return path;
}

async function benchmarkReads(node: QuotaNode, type: string): Promise<void> {
  const small = await trackedTree(node, `/mnt/${type}/small`, files.few);
  const large = await trackedTree(node, `/mnt/${type}/large`, files.many);
  const samples = { small: [] as number[], large: [] as number[], du: [] as number[] };
  const routes = [small, large].map((path) => `/v1/usage?method=quota&path=${path}`);
  for (let round = 0; round < rounds; round++) {
    const [ofSmall = [], ofLarge = []] = await timeRequests(node, routes, 50);
    samples.small.push(...ofSmall);
    samples.large.push(...ofLarge);
    samples.du.push(Number(await node.sh(`TIMEFORMAT=%R; { time du -sxB1 ${large} >/dev/null; } 2>&1`)));
  }
  const [few, many, du] = [median(samples.small), median(samples.large), median(samples.du)];
  report(`${type}: quota read, ${files.many} files over ${files.few}`, many / few, "wanted: about 1", [
    many,
    few,
  ]);
  report(`${type}: du over quota read, ${files.many} files`, du / many, "wanted: at least 100", [du, many]);
  for (const path of [small, large]) {
    // Out of its place, the tree counts as gone, and is released with no walk.
    await node.sh(`mv ${path} ${path}.done`);
    await node.untrack(path);
  }
}

async function benchmarkScrapes(node: QuotaNode): Promise<void> {
  const paths = Array.from({ length: volumes.many }, (_, at) => `/mnt/xfs/volumes/${at}`);
  await node.sh(`mkdir -p ${paths.join(" ")}`);
  const scrapeWith = async (added: string[], total: number): Promise<number> => {
    await node.batch(added.map((path) => ["POST", "/v1/volumes", { path }]));
    const series = Number(await node.sh(`${curl} http://x/metrics | grep -c '^volready_volume_used_bytes'`));
    if (series !== total) throw new Error(`a scrape shows ${series} volumes, not ${total}`);
    return median((await timeRequests(node, ["/metrics"], 3 * rounds)).flat());
  };
  const few = await scrapeWith(paths.slice(0, volumes.few), volumes.few);
  const many = await scrapeWith(paths.slice(volumes.few), volumes.many);
  report(`scrape, ${volumes.many} volumes over ${volumes.few}`, many / few, "wanted: at most 12", [
    many,
    few,
  ]);
}

const node = await QuotaNode.boot({ memoryMiB: 2048 });
try {
  await node.start({ logLevel: "warn", quota: { scanIntervalSeconds: 3600 } });
  for (const type of filesystems) await benchmarkReads(node, type);
  await benchmarkScrapes(node);
} finally {
  await node.guest.stop();
}
