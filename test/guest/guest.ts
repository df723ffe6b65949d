// A QEMU guest for what the host's kernel cannot show: project quotas, SELinux, systemd and power cuts.
//
//   const guest = await Guest.boot({ disks: [512] });   // in beforeAll, unless whyNoGuest() gives a reason
//   await guest.output("mkfs.xfs -q /dev/vda; mount -o prjquota /dev/vda /mnt");   // throws unless status 0
//   const { status, stdout, stderr } = await guest.run("volready usage /mnt --json");
//   await guest.powerCycle();                           // memory is lost; the disks and /share stay
//   await guest.stop();                                 // in afterAll
//
// Scripts run as root under `bash -e`, may overlap, and may leave processes running (`volready serve &`).
// Inside are `node`, the built checkout at /volready (read-only), and `guest.share` at /share (writable).
// A plain guest also has `volready`, `modprobe`, and every program in the host's /usr. Its root is a tmpfs.
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { copyFile, mkdir, mkdtemp, readFile, rm, truncate, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { inside } from "./images.ts";
import { describeMachine, type GuestOptions, type Machine } from "./qemu.ts";

export { whyNoGuest } from "./images.ts";
export { type GuestOptions, quote } from "./qemu.ts";

export interface ScriptResult {
  status: number;
  stdout: string;
  stderr: string;
}

const defaultTimeoutMs = 300_000;

export class Guest {
  /** The host's side of the guest's /share. */
  readonly share: string;
  readonly #directory: string;
  readonly #machine: Machine;
  readonly #waiting = new Map<number, (outcome: number | string) => void>();
  #qemu: ChildProcess | undefined;
  #scripts = 0;

  private constructor(directory: string, machine: Machine) {
    this.share = join(directory, "share");
    this.#directory = directory;
    this.#machine = machine;
  }

  static async boot(options: GuestOptions = {}): Promise<Guest> {
    const directory = await mkdtemp(join(tmpdir(), "volready-guest-"));
    try {
      const share = join(directory, "share");
      await mkdir(join(share, ".guest"), { recursive: true });
      await copyFile(inside("agent.sh"), join(share, ".guest/agent.sh"));
      const disks = await Promise.all(
        (options.disks ?? [512, 512]).map((size, index) => blankDisk(join(directory, `disk${index}`), size)),
      );
      const machine = await describeMachine(options, { share, disks, console: join(directory, "console") });
      const guest = new Guest(directory, machine);
      await guest.start();
      return guest;
    } catch (error) {
      await rm(directory, { recursive: true, force: true });
      throw error;
    }
  }

  /** Rejects only if the script times out or the guest dies. */
  async run(script: string, { timeoutMs = defaultTimeoutMs } = {}): Promise<ScriptResult> {
    const id = ++this.#scripts;
    const job = join(this.share, ".guest", `${id}`);
    await writeFile(`${job}.sh`, script);
    this.#qemu?.stdin?.write(`${id}\n`);
    const outcome = await this.#answerTo(id, timeoutMs);
    const [stdout, stderr] = await Promise.all([textOf(`${job}.out`), textOf(`${job}.err`)]);
    if (typeof outcome === "number") return { status: outcome, stdout, stderr };
    const lastLines = (await this.console()).slice(-4000);
    throw new Error(`${outcome}\n${script}\n${stdout}${stderr}\nconsole:\n${lastLines}`);
  }

  /** The standard output of a script that must succeed. */
  async output(script: string, options?: { timeoutMs?: number }): Promise<string> {
    const { status, stdout, stderr } = await this.run(script, options);
    if (status !== 0)
      throw new Error(`status ${status} from the guest's script\n${script}\n${stdout}${stderr}`);
    return stdout;
  }

  console(): Promise<string> {
    return textOf(join(this.#directory, "console"));
  }

  /** Boots again after `kill`, on the same disks. */
  async start(): Promise<void> {
    // With the death signal, a test run that is killed leaves no guest behind.
    const qemu = spawn("setpriv", ["--pdeathsig", "KILL", "qemu-system-x86_64", ...this.#machine.qemuArgs]);
    this.#qemu = qemu;
    let complaints = "";
    const complain = (text: unknown) => {
      complaints += text;
    };
    qemu.on("error", complain);
    qemu.stderr.on("data", complain);
    qemu.stdin.on("error", complain);
    qemu.on("close", () => {
      this.#qemu = undefined;
      for (const settle of this.#waiting.values()) settle(`the guest has stopped ${complaints}`);
    });
    createInterface(qemu.stdout).on("line", (line) => {
      const [id, status] = line.split(" ");
      this.#waiting.get(Number(id))?.(Number(status));
    });
    try {
      // The port drops what is sent before the agent has opened it, so the agent speaks first.
      const outcome = await this.#answerTo(0, defaultTimeoutMs);
      if (outcome !== 0) throw new Error(`${outcome}\nconsole:\n${await this.console()}`);
      await this.output(this.#machine.setUp);
    } catch (error) {
      await this.kill();
      throw error;
    }
  }

  /** A power cut: whatever the guest has not yet sent to its disks is lost. */
  async kill(): Promise<void> {
    if (!this.#qemu) return;
    const closed = once(this.#qemu, "close");
    this.#qemu.kill("SIGKILL");
    await closed;
  }

  async powerCycle(): Promise<void> {
    await this.kill();
    await this.start();
  }

  async stop(): Promise<void> {
    await this.kill();
    await rm(this.#directory, { recursive: true, force: true });
  }

  /** The script's exit status, or the reason why there is none. */
  #answerTo(id: number, timeoutMs: number): Promise<number | string> {
    return new Promise((resolve) => {
      if (!this.#qemu) return resolve("the guest is not running");
      const settle = (outcome: number | string) => {
        clearTimeout(timer);
        this.#waiting.delete(id);
        resolve(outcome);
      };
      const timer = setTimeout(settle, timeoutMs, `the guest gave no answer in ${timeoutMs} ms`);
      this.#waiting.set(id, settle);
    });
  }
}

async function blankDisk(path: string, mebibytes: number): Promise<string> {
  await writeFile(path, "");
  await truncate(path, mebibytes * 2 ** 20);
  return path;
}

const textOf = (path: string) => readFile(path, "utf8").catch(() => "");
