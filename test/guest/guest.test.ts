import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { Guest, whyNoGuest } from "./guest.ts";

test("the harness reports scripts faithfully, and a power cut loses exactly what was not synced", async (t) => {
  const reason = whyNoGuest();
  t.skip(reason !== undefined, reason);
  const guest = await Guest.boot({ disks: [64] });
  t.onTestFinished(() => guest.stop());

  expect(await guest.run("echo out; echo err >&2; sleep 600 & exit 3")).toEqual({
    status: 3,
    stdout: "out\n",
    stderr: "err\n",
  });
  await expect(guest.output("false; true")).rejects.toThrow("status 1");
  await expect(guest.run("sleep 600", { timeoutMs: 100 })).rejects.toThrow("no answer");
  await guest.output("node -p process.version > /share/version");
  expect(readFileSync(join(guest.share, "version"), "utf8").trim()).toBe(process.version);

  await guest.output(`
    mkfs.ext4 -q /dev/vda; mount -o commit=600 /dev/vda /mnt
    touch /mnt/synced; sync; touch /mnt/unsynced`);
  await guest.powerCycle();
  expect(await guest.output("mount /dev/vda /mnt; ls /mnt")).toBe("lost+found\nsynced\n");
});
