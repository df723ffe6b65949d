// The encoder here follows the protobuf wire format by itself, and shares no code with the proxy's reader.
import fc from "fast-check";
import { expect, it } from "vitest";
import {
  nodeMethods,
  readCapabilities,
  readPublish,
  readUsage,
  readVolume,
  withCapabilities,
  withoutMountGroup,
  withUsage,
} from "../../src/adapters/csi/messages.ts";
import { sized } from "../support/run.ts";

const seeded = { seed: 20_240_611, numRuns: sized(500, 50_000) };

function varint(value) {
  const bytes = [];
  let rest = BigInt(value);
  for (; rest > 127n; rest >>= 7n) bytes.push(Number(rest & 127n) | 128);
  return Buffer.from([...bytes, Number(rest)]);
}
const tag = (field, wireType) => varint(field * 8 + wireType);
const number = (field, value) => Buffer.concat([tag(field, 0), varint(value)]);
function nested(field, ...parts) {
  const body = Buffer.concat(parts.map((part) => Buffer.from(part)));
  return Buffer.concat([tag(field, 2), varint(body.length), body]);
}

const text = fc.oneof(
  fc.string({ unit: "binary" }),
  fc.constantFrom("__proto__", "constructor", "volready/modes"),
);
const count = fc.maxSafeNat();
const unknownFields = fc
  .array(
    fc
      .tuple(fc.integer({ min: 9, max: 2 ** 29 - 1 }), fc.nat(3), fc.uint8Array(), count)
      .map(
        ([field, kind, bytes, value]) =>
          [
            number(field, value),
            nested(field, bytes),
            Buffer.concat([tag(field, 1), Buffer.alloc(8, value)]),
            Buffer.concat([tag(field, 5), Buffer.alloc(4, value)]),
          ][kind],
      ),
    { maxLength: 3 },
  )
  .map((fields) => Buffer.concat(fields));

const publishes = fc
  .record({
    targetPath: text,
    readOnly: fc.boolean(),
    accessMode: fc.nat(9),
    mount: fc.option(fc.record({ fsType: text, group: text, hasContextFlag: fc.boolean() }), {
      nil: undefined,
    }),
    attributes: fc.array(fc.tuple(text, text)),
    extra: unknownFields,
  })
  .chain(({ extra, attributes, ...expected }) => {
    const { targetPath, readOnly, accessMode, mount } = expected;
    const flags = mount?.hasContextFlag ? ["noatime", 'context="u:r:t:s0:c1,c2"'] : ["fscontext=u:r:t:s0"];
    const accessType = mount
      ? nested(
          2,
          nested(3, mount.group),
          extra,
          ...flags.map((flag) => nested(2, flag)),
          nested(1, mount.fsType),
        )
      : nested(1);
    const fields = [
      nested(1, "volume"),
      nested(3, "stage"),
      nested(4, targetPath),
      nested(5, extra, nested(3, number(1, accessMode), extra), accessType),
      number(6, Number(readOnly)),
      nested(7, nested(1, "password"), nested(2, "secret")),
      Buffer.concat(attributes.map(([key, value]) => nested(8, nested(1, key), nested(2, value)))),
      extra,
    ];
    return fc.shuffledSubarray(fields, { minLength: fields.length }).map((shuffled) => ({
      bytes: Buffer.concat(shuffled),
      expected: { ...expected, volumeId: "volume", stagingPath: "stage", attributes: new Map(attributes) },
    }));
  });

it("reads a publish in any order of fields, among unknown ones", () => {
  fc.assert(
    fc.property(publishes, ({ bytes, expected }) => {
      expect(readPublish(bytes)).toEqual(expected);
    }),
    seeded,
  );
});

it("never takes a path that was cut short for a whole one", () => {
  fc.assert(
    fc.property(publishes, fc.nat(), ({ bytes, expected }, cut) => {
      const read = readPublish(bytes.subarray(0, cut % bytes.length));
      expect([undefined, "", expected.targetPath]).toContain(read?.targetPath);
      const path = nested(2, `/${expected.targetPath}`);
      expect(readVolume(path)?.path).toBe(`/${expected.targetPath}`);
      expect(readVolume(path.subarray(0, cut % path.length))?.path || undefined).toBeUndefined();
    }),
    seeded,
  );
});

it("never throws, whatever the bytes", () => {
  const damaged = fc.tuple(publishes, fc.nat(), fc.nat(255)).map(([{ bytes }, at, value]) => {
    const copy = Buffer.from(bytes);
    copy[at % copy.length] = value;
    return copy;
  });
  const small = fc.uint8Array({ max: 0x2f }).map(Buffer.from);
  fc.assert(
    fc.property(fc.oneof(damaged, small, fc.uint8Array().map(Buffer.from)), (bytes) => {
      expect(() => {
        for (const read of [readPublish, readVolume, readCapabilities, readUsage]) read(bytes);
        withUsage(bytes, []);
        withoutMountGroup(nodeMethods.publish, bytes);
      }).not.toThrow();
    }),
    { ...seeded, numRuns: seeded.numRuns * 4 },
  );
});

it("refuses groups nested a million deep", () => {
  expect(readPublish(Buffer.alloc(1_000_000, tag(15, 3)))).toBeUndefined();
});

it("adds a capability after the driver's own bytes", () => {
  const capability = (type) => nested(1, nested(1, number(1, type)));
  fc.assert(
    fc.property(fc.array(fc.nat(200)), unknownFields, (types, extra) => {
      const own = Buffer.concat([...types.map(capability), nested(1, extra), extra]);
      expect(readCapabilities(own)).toEqual(types);
      expect(withCapabilities(own, [6])).toEqual(Buffer.concat([own, capability(6)]));
    }),
    seeded,
  );
});

it("replaces the usage in a stats response, and nothing else", () => {
  const positive = fc.integer({ min: 1, max: Number.MAX_SAFE_INTEGER });
  const usages = fc.array(
    fc.record({ available: positive, total: positive, used: positive, unit: fc.constantFrom(1, 2) }),
  );
  const encoded = (list) =>
    list.map(({ available, total, used, unit }) =>
      nested(1, number(1, available), number(2, total), number(3, used), number(4, unit)),
    );
  fc.assert(
    fc.property(usages, usages, text, unknownFields, (old, fresh, health, extra) => {
      const condition = nested(2, nested(2, health));
      const own = Buffer.concat([condition, ...encoded(old), extra]);
      expect(readUsage(own)).toEqual(old);
      expect(withUsage(own, fresh)).toEqual(Buffer.concat([...encoded(fresh), condition, extra]));
    }),
    seeded,
  );
});

it.each([
  ["stage", 4, 5],
  ["publish", 5, 7],
])("takes the group out of a %s, and nothing else", (method, capability, secrets) => {
  fc.assert(
    fc.property(text, text, unknownFields, (group, flag, extra) => {
      const request = (...groups) =>
        Buffer.concat([
          extra,
          nested(3, "/staging"),
          nested(
            capability,
            nested(3, number(1, 1)),
            nested(2, extra, ...groups, nested(2, flag), ...groups),
            extra,
          ),
          nested(secrets, nested(1, "password"), nested(2, nested(3, "looks like a group"))),
        ]);
      expect(withoutMountGroup(nodeMethods[method], request(nested(3, group)))).toEqual(request());
      expect(withoutMountGroup(nodeMethods[method], request())).toEqual(request());
    }),
    seeded,
  );
});
