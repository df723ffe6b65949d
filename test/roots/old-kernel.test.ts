// Linux 5.8 is stood in for by hiding the calls that came later.
import { expect, it } from "vitest";
import { isSupportedKernel } from "../../src/platform/native/addon.ts";
import { daemonIn, smallTree } from "../daemon/setup.ts";
import { runCli } from "../support/cli.ts";
import { commands } from "../support/engine.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { du, notPreparedFor } from "../support/oracle.ts";
import { asOldKernel } from "../support/tools.ts";

it.each([
  ["5.7.19", false],
  ["4.19.0-27-amd64", false],
  ["5.8.0", true],
  ["5.10.0-35-cloud-amd64", true],
  ["6.1.0", true],
])("Linux %s is supported: %s", (release, supported) => {
  expect(isSupportedKernel(release)).toBe(supported);
});

describeWith([disk("xfs"), program("setarch")], "on the oldest kernel", () => {
  const scratch = useScratch();
  const { prepare, usage } = commands(scratch, () => ({ prefix: asOldKernel() }));
  const newTree = () => smallTree(scratch(), mountDisk(scratch(), "xfs")).path;
  const unsupported = { code: "unsupported", message: expect.stringContaining("Linux 5.14") };

  it("a volume is prepared and measured, and only its quota is refused", async () => {
    const path = newTree();
    expect((await prepare(path, "--group", 2000)).json.state).toBe("done");
    expect(notPreparedFor(path, 2000)).toEqual([]);
    expect((await usage(path)).json).toMatchObject({ method: "walk", ...du(path) });
    expect((await usage(path, "--method", "quota")).json.error).toMatchObject(unsupported);
  });

  it("the daemon tracks a volume, and refuses a limit", async () => {
    const daemon = await daemonIn(scratch(), {}, { wrapper: asOldKernel() });
    const path = newTree();
    expect((await daemon.call("POST", "/v1/volumes", { path })).status).toBe(200);
    const limited = await daemon.call("POST", "/v1/volumes", { path, limitBytes: 2 ** 20 });
    expect(limited.body.error).toMatchObject(unsupported);
  });

  it("doctor names the kernel that quotas need, and finds no fault with the calls", async () => {
    const { json } = await runCli(["doctor", newTree(), "--json"], { prefix: asOldKernel() });
    const note = { status: "note", remedy: expect.stringContaining("Linux 5.14") };
    expect(Object.fromEntries(json.checks.map((check) => [check.name, check]))).toMatchObject({
      statx: { status: "ok" },
      quotactl_fd: note,
      quota: note,
    });
  });

  it("an older one is refused by name", async () => {
    const args = ["prepare", scratch().dir(), "--group", 2000, "--json"];
    const { status, json } = await runCli(args, { prefix: ["setarch", "--uname-2.6"] });
    expect([status, json.error.message]).toEqual([2, expect.stringContaining("needs Linux 5.8")]);
  });
});
