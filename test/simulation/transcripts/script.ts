// A script does things to a node in a fixed order, and gives a transcript of what the daemon does in answer. The oracle
// judges only the volume. These pin the rest: the answers, the calls to the driver, the order of writes, the events.
import { drained } from "../edges/clock.ts";
import { current } from "../edges/current.ts";
import { AddonTap } from "./addon.ts";
import { ScriptedKubelet } from "./kubelet.ts";
import { type Given, Rig } from "./rig.ts";
import { ScriptedRuntime } from "./runtime.ts";
import { type Channel, inWords, Transcript } from "./transcript.ts";

type Play = (cast: { node: Rig; kubelet: ScriptedKubelet; runtime: ScriptedRuntime }) => Promise<unknown>;
export type Script = [title: string, given: Given, play: Play];

export interface Collection {
  channels: Channel[];
  scripts: Script[];
}

const mostEvents = 10_000;

export async function transcriptOf([title, given, play]: Script, channels: Channel[]): Promise<string> {
  const transcript = new Transcript(channels);
  transcript.step(`## ${title}`);
  if (Object.keys(given).length > 0) transcript.step(`given ${inWords(given)}`);
  const node = new Rig(given, transcript);
  AddonTap.active = node.addon;
  current.onMetric = (name, labels = {}, value = 1) => transcript.metric(name, labels, value);

  let isOver = false;
  const run = async (): Promise<void> => {
    await node.start();
    await play({ node, kubelet: new ScriptedKubelet(node), runtime: new ScriptedRuntime(node) });
    await node.pass(0.9);
    node.show();
  };
  run()
    .catch((error) => current.fail(`the script throws ${error}`))
    .finally(() => {
      isOver = true;
    });
  await drained();
  for (let events = 0; !isOver && events < mostEvents; events++) {
    node.clock.runNext();
    await drained();
  }
  if (!isOver) current.fail("the script never ends");
  AddonTap.active = current.onMetric = undefined;
  return transcript.text;
}
