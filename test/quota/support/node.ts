// A guest with project quotas on XFS and ext4, and one daemon in it. Node is slow to start there, so curl drives it.
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Guest, type GuestOptions, quote } from "../../guest/guest.ts";
import { sized } from "../../support/run.ts";

export const filesystems = ["xfs", "ext4"] as const;
export const socket = "/run/volready.sock";
export const curl = `curl -sS --unix-socket ${socket}`;

export const mountDisks = `
  mount -o prjquota /dev/vda /mnt/xfs
  mount -o prjquota /dev/vdb /mnt/ext4`;

// biome-ignore lint/suspicious/noExplicitAny: tests assert on the shape of what arrives
type Json = any;

export class QuotaNode {
  private constructor(readonly guest: Guest) {}

  static async boot(options: GuestOptions = {}): Promise<QuotaNode> {
    const guest = await Guest.boot({ disks: [512, 512, 320], ...options });
    await guest.output(`
      mkfs.xfs -q /dev/vda
      mkfs.ext4 -q -b 4096 -I 256 -i 4096 -O quota,project /dev/vdb
      mkdir -p /mnt/xfs /mnt/ext4 /etc ${mountDisks}`);
    return new QuotaNode(guest);
  }

  sh(script: string): Promise<string> {
    return this.guest.output(script, { timeoutMs: 3_000_000 });
  }

  /** Repeats a command in the guest until it succeeds. */
  async until(condition: string, seconds = sized(60, 1200)): Promise<void> {
    await this.sh(`until ${condition}; do [ $SECONDS -lt ${seconds} ]; sleep 0.2; done`);
  }

  async start({ quota, ...config }: Json = {}): Promise<void> {
    const all = { socket, allowedPaths: ["/mnt"], quota: { scanIntervalSeconds: 1, ...quota }, ...config };
    await writeFile(join(this.guest.share, "config.yaml"), JSON.stringify(all));
    await this.sh(`
      NODE_COMPILE_CACHE=/tmp/node-cache volready serve --config /share/config.yaml >>/tmp/log 2>&1 &
      echo $! > /tmp/pid
      until ${curl} -f http://x/healthz >/dev/null 2>&1; do
        kill -0 $! || { tail /tmp/log; exit 1; }
        sleep 0.5
      done`);
  }

  async kill(signal = "KILL"): Promise<void> {
    await this.sh(`kill -${signal} $(cat /tmp/pid)`);
    await this.until("! grep -qs '^State:.[^Z]' /proc/$(cat /tmp/pid)/task/*/status");
  }

  async call(method: string, route: string, body?: Json): Promise<Json> {
    return JSON.parse(await this.sh(request(method, route, body)));
  }

  track(path: string, more: Json = {}): Promise<Json> {
    return this.call("POST", "/v1/volumes", { path, ...more });
  }

  untrack(path: string): Promise<Json> {
    return this.call("DELETE", `/v1/volumes?${new URLSearchParams({ path })}`);
  }

  usage(path: string, query: Json = { method: "quota" }): Promise<Json> {
    return this.call("GET", `/v1/usage?${new URLSearchParams({ path, ...query })}`);
  }

  async volume(path: string): Promise<Json> {
    return (await this.call("GET", "/v1/volumes")).volumes.find((each: Json) => each.path === path);
  }

  /** Sends many requests through one curl, and returns their answers. */
  async batch(calls: [method: string, route: string, body?: Json][]): Promise<Json[]> {
    const blocks = calls.map(([method, route, body]) =>
      [
        `unix-socket = ${socket}`,
        `request = ${method}`,
        `url = "http://x${route}"`,
        'write-out = "\\n"',
        ...(body ? [`json = ${JSON.stringify(JSON.stringify(body))}`] : []),
      ].join("\n"),
    );
    await writeFile(join(this.guest.share, "batch"), blocks.join("\nnext\n"));
    return linesOf(await this.sh("curl -sS -K /share/batch")).map((line) => JSON.parse(line));
  }

  async du(path: string): Promise<{ bytes: number; inodes: number }> {
    const text = await this.sh(`sync; du -sxB1 ${quote(path)}; du -sx --inodes ${quote(path)}`);
    const [bytes = 0, inodes = 0] = linesOf(text).map((line) => Number.parseInt(line, 10));
    return { bytes, inodes };
  }

  /** Each project that has usage or limits, by the filesystem's own tool. */
  async report(type: string): Promise<Record<number, Json>> {
    const command = type === "xfs" ? "xfs_quota -x -c 'report -pbinN' /mnt/xfs" : "repquota -Pnv /mnt/ext4";
    const rows = linesOf(await this.sh(`sync; ${command}`))
      .filter((line) => line.startsWith("#"))
      .map(
        (line) =>
          line
            .replace(/\[.*?\]|\d+days|\d+:\d+/g, "")
            .match(/\d+/g)
            ?.map(Number) ?? [],
      )
      .map((numbers) => (type === "xfs" ? numbers.filter((_, at) => at !== 4 && at !== 8) : numbers))
      .filter(([id, ...figures]) => id !== 0 && figures.some(Boolean));
    return Object.fromEntries(
      rows.map(([id, used = 0, , limit = 0, inodes, , limitInodes]) => [
        id,
        { bytes: used * 1024, inodes, limitBytes: limit * 1024, limitInodes },
      ]),
    );
  }

  /** The distinct project IDs of a tree's directories and files, by lsattr. */
  async idsIn(path: string): Promise<number[]> {
    const text = await this.sh(`find ${path} -type d,f -exec lsattr -dp {} + | awk '{print $1}' | sort -un`);
    return linesOf(text).map(Number);
  }
}

export const linesOf = (text: string): string[] => text.split("\n").filter(Boolean);

export const request = (method: string, route: string, body?: Json): string =>
  `${curl} -X ${method} ${quote(`http://x${route}`)} ${body ? `--json ${quote(JSON.stringify(body))}` : ""}`;
