// Plays many histories in step on one node, so that they share a daemon and each kill of it.
import { setTimeout as sleep } from "node:timers/promises";
import type { ProfileName } from "../csi/profiles.ts";
import type { Message } from "../csi/protocol.ts";
import { isMapped } from "../starts/setup.ts";
import { type DiskType, mountDisk } from "../support/mounts.ts";
import { withScratch } from "../support/scratch.ts";
import { startHands } from "./hands.ts";
import { type History, type Start, simpler } from "./history.ts";
import { type Node, type Pod, startNode } from "./node.ts";
import { Twins } from "./twins.ts";

export interface Setting {
  /** Keys of the proxy. With any, a pod may start before its walk ends, and is judged once that has. */
  proxy: Message;
  disk: DiskType;
  profile?: ProfileName;
}

export interface Played {
  history: History;
  twins: Twins;
  fault?: string;
}

/** How often the cases came up that the test exists for. */
export interface Coverage {
  judged: number;
  /** Publishes that a kill left unanswered. */
  cutShort: number;
  /** Pods that started ahead of their walk. */
  early: number;
  mapped: number;
}

/** One pod of one history. */
interface Turn {
  played: Played;
  start: Start;
  pod: Pod;
  running: boolean;
}

class Round {
  readonly #node: Node;
  readonly #sweeps: boolean;
  readonly #coverage: Coverage;

  constructor(node: Node, sweeps: boolean, coverage: Coverage) {
    this.#node = node;
    this.#sweeps = sweeps;
    this.#coverage = coverage;
  }

  async play(turns: Turn[]): Promise<void> {
    await Promise.all(
      turns.filter(({ start }) => !start.kill).map((turn) => turn.pod.start().then(() => this.#run(turn))),
    );
    await this.#node.untilIdle();
    await this.#startAcrossKill(turns.filter(({ start }) => start.kill));

    const running = turns.filter((turn) => turn.running);
    await this.#untilSwept(running);
    await Promise.all(
      running.map(async (turn) => {
        const { played, start, pod } = turn;
        this.#judge(turn);
        for (const act of start.acts) played.fault ??= await played.twins.doAct(act, start.pod, pod.target);
        await pod.stop();
      }),
    );
  }

  /** Once for each daemon, when it has served its last pod. */
  countEarlyStarts(): void {
    const starts = this.#node.rig.daemon.logs().filter(({ msg }) => msg === "the pod may start");
    this.#coverage.early += starts.filter(({ strategy }) => strategy === "swept").length;
  }

  /** The kill comes once a third of the pods have started. The others are then at every stage of their jobs. */
  async #startAcrossKill(turns: Turn[]): Promise<void> {
    if (turns.length === 0) return;
    const { rig } = this.#node;
    const before = turns.map(({ played }) => played.twins.fingerprint());
    let answered = 0;
    const started = await Promise.all(
      turns.map(async ({ pod }) => {
        const { code } = await pod.publish();
        if (++answered === Math.ceil(turns.length / 3)) await rig.daemon.kill("SIGKILL");
        return code === "OK";
      }),
    );
    this.countEarlyStarts();
    await rig.restart();
    await Promise.all(
      turns.map(async (turn, at) => {
        const { twins } = turn.played;
        twins.story.push(`  the daemon is killed ${started[at] ? "after" : "before"} its answer`);
        if (!started[at]) this.#coverage.cutShort++;
        if (!started[at] && turn.start.kill === "deleted" && !this.#sweeps) {
          // kubelet's walk cannot be stopped, so the pod is deleted either before it or after it.
          if (twins.fingerprint() !== before[at]) twins.setUpTheirs(turn.start.pod);
          twins.story.push("  the pod is deleted");
          return turn.pod.stop();
        }
        if (!started[at]) await turn.pod.start();
        await this.#run(turn);
      }),
    );
  }

  /** What a pod does as soon as it has its volume. */
  async #run(turn: Turn): Promise<void> {
    const { played, start, pod } = turn;
    played.twins.setUpTheirs(start.pod);
    played.twins.unsweptUsers.add(start.pod.user);
    if (!this.#sweeps) this.#judge(turn);
    for (const at of start.hides) {
      const hide = { does: "chmod", at, private: true } as const;
      played.fault ??= await played.twins.doAct(hide, start.pod, pod.target, { early: this.#sweeps });
    }
    if (isMapped(pod.target)) this.#coverage.mapped++;
    turn.running = !start.brief;
    if (turn.running) return;
    played.twins.story.push("  the pod is deleted at once");
    await pod.stop();
  }

  /** A restarted daemon may take a moment to list the sweeps that it resumes, so a fault is given time to heal. */
  async #untilSwept(turns: Turn[]): Promise<void> {
    const isKept = ({ played, start, pod }: Turn) =>
      !start.kill || !played.twins.brokenPromise(start.pod, pod.target);
    await this.#node.untilIdle();
    if (!this.#sweeps || turns.every(isKept)) return;
    await sleep(2000);
    await this.#node.untilIdle();
  }

  #judge({ played, start, pod }: Turn): void {
    this.#coverage.judged++;
    played.twins.unsettled = false;
    if (this.#sweeps) played.twins.spareOwnEntries(pod.target);
    played.twins.unsweptUsers.clear();
    played.fault ??= played.twins.brokenPromise(start.pod, pod.target);
  }
}

/** A history stops at its first fault. */
export function play(
  histories: History[],
  { proxy, disk, profile }: Setting,
  coverage: Coverage,
): Promise<Played[]> {
  return withScratch(async (scratch) => {
    const filesystem = mountDisk(scratch, disk);
    // The cap stretches a walk of a dozen entries, so that kills and pods' writes fall inside it.
    const node = await startNode(scratch, proxy, { maxCallsPerSecond: 30, limits: { history: 1 } }, profile);
    const hands = startHands(scratch);
    const all: Played[] = histories.map((history) => ({
      history,
      twins: new Twins(scratch.dir(filesystem), scratch.dir(filesystem), hands),
    }));
    const round = new Round(node, Object.keys(proxy).length > 0, coverage);
    for (let at = 0; all.some(({ history }) => at < history.length); at++) {
      const turns = all.flatMap((played) => {
        const { history, twins, fault } = played;
        const start = history[at];
        if (!start || fault) return [];
        for (const chore of start.before) twins.doChore(chore);
        if (node.profile.rootMode) twins.resetRoots(node.profile.rootMode);
        twins.unsettled = true;
        const { user, fsGroup, policy = "no policy" } = start.pod;
        twins.story.push(`a pod of user ${user} starts with fsGroup ${fsGroup} and ${policy}`);
        return { played, start, pod: node.schedule(twins.ours, start.pod), running: false };
      });
      await round.play(turns);
    }
    round.countEarlyStarts();
    return all;
  });
}

export const noCoverage = (): Coverage => ({ judged: 0, cutShort: 0, early: 0, mapped: 0 });

/** Tells the shortest history that a minute's search finds among those that this one holds. */
export async function shortestStory(failed: Played, setting: Setting): Promise<string> {
  let shortest = failed;
  for (const deadline = Date.now() + 60_000; Date.now() < deadline; ) {
    const shorter = (await play(simpler(shortest.history), setting, noCoverage())).find(({ fault }) => fault);
    if (!shorter) break;
    shortest = shorter;
  }
  return storyOf(shortest);
}

const storyOf = ({ twins, fault }: Played): string => [...twins.story, fault].join("\n");
