// SPDX-License-Identifier: Apache-2.0

package main

import (
	"strings"
	"testing"
)

const testData = "../../../../tests/v1/validation/"

func TestCommand(t *testing.T) {
	for _, c := range []struct {
		args, stdin string
		status      int
		output      string
	}{
		{"conformance " + testData + "conformance_vectors.json", "", 0, " 0 failed"},
		{"conformance -", `{"weight_scale": 65535}`, 1, "FAIL weight_scale"},
		{"conformance -", `{"contract_version": "1.0.0"}`, 2, "no vectors"},
		{"conformance -", `{"weight_scale": 65536, "case": []}`, 2, `unknown field "case"`},
		{"conformance -", `{"weight_scale": 65536} {}`, 2, "more follows"},
		{"verify " + testData + "fixtures/artifact-1.0.0.json", "", 0, `"verdict":"honest","reason":null`},
		{"verify " + testData + "fixtures/artifact-1.0.0.json", "", 0, "delivered text were not checked"},
		{"verify -", `{"request": {"inference_id": "a"}, "response": 1}`, 3, `"reason":"malformed_response"`},
		{"verify -", "", 2, "not valid JSON"},
		{"verify no-such-file", "", 2, "no-such-file"},
		{"verify .", "", 2, "directory"},
		{"verify", "", 2, "Usage"},
		{"vote x", "", 2, "Usage"},
		{"--version", "", 0, "1.1.0"},
		{"verify --help", "", 0, "Usage"},
	} {
		var output strings.Builder
		status := run(strings.Fields(c.args), strings.NewReader(c.stdin), &output, &output)
		if status != c.status || !strings.Contains(output.String(), c.output) {
			t.Errorf("detsample %s: exit %d, with %q", c.args, status, &output)
		}
	}
}
