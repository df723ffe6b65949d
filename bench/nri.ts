// What the NRI plugin adds to a container's start, and what it keeps of pods that have gone.
// The runtime and the API server are stand-ins, so the delay is the plugin's own. Project IDs need a guest.
import { join } from "node:path";
import { build } from "esbuild";
import { startRig } from "../test/nri/rig.ts";
import { QuotaNode } from "../test/quota/support/node.ts";
import { withScratch } from "../test/support/scratch.ts";
import { churn } from "./nri/churn.ts";
import { median, report, smoke } from "./support/figures.ts";

const starts = smoke ? 5 : 200;
const pods = smoke ? 20 : 1000;
/** The guest is emulated, and a thousand pods take it many minutes. */
const podsInGuest = smoke ? 4 : process.env.VOLREADY_STRESS === "1" ? 1000 : 60;

await withScratch(async (scratch) => {
  const rig = await startRig(scratch, { track: true });
  const claim = rig.claim();
  await (await rig.pod([claim]).start()).remove();

  /** A runtime takes at least 100 ms from a sandbox's event to the first container, in which the plugin works. */
  async function delayOf(volumes: object[], pauseMs: number): Promise<number> {
    const pod = rig.pod(volumes);
    let startedAt = performance.now();
    await pod.runSandbox();
    const forSandbox = performance.now() - startedAt;
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
    startedAt = performance.now();
    const { code } = await pod.create();
    const delay = forSandbox + performance.now() - startedAt;
    if (code !== 0) throw new Error("the container was held");
    await pod.remove();
    return delay;
  }
  const delays = { ready: [] as number[], unserved: [] as number[], atOnce: [] as number[] };
  for (let start = 0; start < starts; start++) {
    delays.ready.push(await delayOf([claim], 100));
    delays.unserved.push(await delayOf([], 0));
    delays.atOnce.push(await delayOf([claim], 0));
  }
  report("delay of a container whose volume is ready, median", median(delays.ready), "ms", 20);
  report("  the same, with no time after the sandbox", median(delays.atOnce), "ms");
  report("delay of a container with no served volume, median", median(delays.unserved), "ms", 5);
});

const left = await withScratch((scratch) => churn(scratch, scratch.dir(), pods));
report(`volumes on record after ${pods} pods`, left.volumes, "", 0);
report(`series after ${pods} pods`, left.series, "", 0);
report(`growth of the live heap over ${pods} more pods`, left.heapGrowth / 1e6, "MB", 1);

const node = await QuotaNode.boot();
try {
  await build({
    stdin: {
      contents: `import { withScratch } from "../test/support/scratch.ts"; import { churn } from "./nri/churn.ts";
        withScratch((scratch) => churn(scratch, "/mnt/xfs", ${podsInGuest}, { weighs: false }))
          .then((left) => { console.log(JSON.stringify(left)); process.exit(); });`,
      resolveDir: import.meta.dirname,
    },
    outfile: join(node.guest.share, "churn.cjs"),
    bundle: true,
    platform: "node",
    define: {
      "import.meta.dirname": '"/volready/test/support"',
      "import.meta.url": '"file:///volready/test/support/"',
    },
  });
  const inGuest = JSON.parse(await node.sh("node /share/churn.cjs"));
  if (inGuest.limited !== 2 * podsInGuest) throw new Error(`only ${inGuest.limited} volumes had a limit`);
  const projects = Object.keys(await node.report("xfs")).length;
  report(`projects with usage or a limit after ${podsInGuest} pods, on XFS`, projects, "", 0);
  report(`lines in the project files after ${podsInGuest} pods`, inGuest.lines, "", 0);
} finally {
  await node.guest.stop();
}
