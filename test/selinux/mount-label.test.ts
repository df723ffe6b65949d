import { describe, expect, it } from "vitest";
import { isUnconfined, mountLabelOf, subPathsOf } from "../../src/platform/kubernetes/mount-label.ts";

describe("the label that a mount needs for a pod", () => {
  const volumes = [{ name: "data" }];
  const at = (level: string) => ({ seLinuxOptions: { level } });
  const user = (securityContext = {}, mount = {}) => ({
    securityContext,
    volumeMounts: [{ name: "data", ...mount }],
  });
  const bystander = { securityContext: at("s0:c9") };

  it.each([
    ["a level", at("s0:c1"), [user()], "s0:c1", false],
    ["a subPath", at("s0:c1"), [user({}, { subPath: "x" })], "s0:c1", false],
    ["a container's own level", at("s0:c1"), [user(at("s0:c2"))], "s0:c2", false],
    ["another level that does not mount it", at("s0:c1"), [user(), bystander], "s0:c1", false],
    ["a privileged container beside it", at("s0:c1"), [user({ privileged: true }), user()], "s0:c1", false],
    ["no level", {}, [user()], undefined, false],
    ["levels that differ", at("s0:c1"), [user(), user(at("s0:c2"))], undefined, false],
    [
      "a container's options with no level",
      at("s0:c1"),
      [user({ seLinuxOptions: { type: "t" } })],
      undefined,
      false,
    ],
    [
      "the policy Recursive",
      { ...at("s0:c1"), seLinuxChangePolicy: "Recursive" },
      [user()],
      undefined,
      false,
    ],
    ["spc_t", { seLinuxOptions: { type: "spc_t", level: "s0" } }, [user()], undefined, true],
    ["only privileged containers", at("s0:c1"), [user({ privileged: true }), bystander], undefined, true],
  ])("with %s", async (_, securityContext, containers, level, unconfined) => {
    const pod = { spec: { securityContext, containers, volumes } };
    const label = await mountLabelOf(pod, volumes);
    expect([label?.split(":").slice(3).join(":"), isUnconfined(pod)]).toEqual([level, unconfined]);
  });

  it("comes with the subPaths of that volume alone", () => {
    const containers = [user({}, { subPath: "a/b" }), user({}, { name: "other", subPath: "c" }), user()];
    expect(subPathsOf({ spec: { containers } }, volumes)).toEqual(["a/b"]);
  });
});
