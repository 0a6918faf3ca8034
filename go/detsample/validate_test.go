// SPDX-License-Identifier: Apache-2.0

package detsample_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"

	"detsample"
)

const testData = "../../tests/v1/validation/"

// sample returns a request and response saved from a real server.
func sample(t testing.TB, name string) []byte {
	body, err := os.ReadFile(testData + "fixtures/artifact-" + name + ".json")
	if err != nil {
		t.Fatal(err)
	}
	return body
}

func validate(t *testing.T, body []byte, verify detsample.SignatureVerifier) detsample.Result {
	t.Helper()
	result, err := detsample.Validate(body, verify)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// withToken reports another token at one position: one that is listed there, and so
// cannot pass for a draw from the tail, or else one that no vocabulary has.
func withToken(t *testing.T, body []byte, position int) []byte {
	found := regexp.MustCompile(`"token":\s*"(\d+)",\s*"logprobs":\s*(\{.*?\})`).FindAllSubmatchIndex(body, -1)
	at := found[position]
	var logprobs map[string]string
	if err := json.Unmarshal(body[at[4]:at[5]], &logprobs); err != nil {
		t.Fatal(err)
	}
	other := "9999999999"
	for token := range logprobs {
		if token != string(body[at[2]:at[3]]) && token < other {
			other = token
		}
	}
	return []byte(string(body[:at[2]]) + other + string(body[at[3]:]))
}

func TestRealAnswers(t *testing.T) {
	for _, name := range []string{"1.0.0", "1.1.0", "stream"} {
		body := sample(t, name)
		honest := validate(t, body, nil)
		if honest.Verdict != detsample.Honest || honest.Replay.NHonest == 0 {
			t.Fatalf("%s: %+v", name, honest)
		}
		for position := 0; position < honest.Replay.NHonest; position++ {
			result := validate(t, withToken(t, body, position), nil)
			if result.Reason != detsample.ReplayMismatch || result.Replay.FraudPosition != position {
				t.Errorf("%s, changed at %d: %+v", name, position, result)
			}
		}
	}
	if result := validate(t, sample(t, "greedy"), nil); result.Reason != detsample.GreedyNeedsDistance {
		t.Errorf("greedy: %+v", result)
	}
}

func TestOnlyTheGivenVerifierVouchesForASignature(t *testing.T) {
	key, signature := bytes.Repeat([]byte{2}, 33), bytes.Repeat([]byte{7}, 64)
	fields := `{"signature":"` + hex.EncodeToString(signature) + `1b","public_key":"` + hex.EncodeToString(key) + `",`
	body := bytes.Replace(withToken(t, sample(t, "1.0.0"), 0), []byte("{"), []byte(fields), 1)

	unchecked := validate(t, body, nil)
	if unchecked.Verdict != detsample.Inconclusive || unchecked.Fault != detsample.FaultValidator {
		t.Errorf("with no verifier: %+v", unchecked)
	}
	refuse := func(_, _, _ []byte) bool { return false }
	if result := validate(t, body, refuse); result.Reason != detsample.BadSignature || result.Replay != nil {
		t.Errorf("with a verifier that refuses: %+v", result)
	}
	accept := func(k, digest, s []byte) bool {
		return bytes.Equal(k, key) && hex.EncodeToString(digest) == unchecked.Digest && bytes.Equal(s, signature)
	}
	if result := validate(t, body, accept); result.Verdict != detsample.Fraud {
		t.Errorf("with a verifier that accepts: %+v", result)
	}
}

func TestOverLimitIsALimitError(t *testing.T) {
	_, err := detsample.Validate([]byte(strings.Repeat("[", 129)), nil)
	if limit := new(detsample.LimitError); !errors.As(err, &limit) || limit.Limit != 128 {
		t.Errorf("got %v", err)
	}
}

func FuzzValidate(f *testing.F) {
	for _, name := range []string{"1.0.0", "greedy", "stream"} {
		f.Add(sample(f, name))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		result, err := detsample.Validate(body, nil)
		if err != nil {
			return
		}
		if (result.Verdict == detsample.Honest) != (result.Reason == "") {
			t.Errorf("the verdict and reason disagree: %+v", result)
		}
		if result.Verdict == detsample.Honest && (result.Replay.NHonest == 0 || result.Replay.NInconclusive > 0) {
			t.Errorf("honest without covering every position: %+v", result.Replay)
		}
	})
}

func TestThePreimageHashesToTheDigest(t *testing.T) {
	body := sample(t, "stream")
	var parts struct{ Response json.RawMessage }
	if err := json.Unmarshal(body, &parts); err != nil {
		t.Fatal(err)
	}
	ofResponse, _ := detsample.DigestPreimage(parts.Response)
	ofBody, _ := detsample.PreimageOf(body)
	sum := sha256.Sum256(ofResponse)
	if hex.EncodeToString(sum[:]) != validate(t, body, nil).Digest || !bytes.Equal(ofResponse, ofBody) {
		t.Error("a preimage does not hash to the digest")
	}
}

func TestTheVerifierGetsALowS(t *testing.T) {
	r, low := strings.Repeat("11", 32), strings.Repeat("00", 31)+"01"
	high := "fffffffffffffffffffffffffffffffebaaedce6af48a03bbfd25e8cd0364140"
	for _, s := range []string{low, high} {
		fields := `{"signature":"` + r + s + `","public_key":"` + strings.Repeat("02", 33) + `",`
		body := append([]byte(fields), sample(t, "1.0.0")[1:]...)
		result := validate(t, body, func(_, _, signature []byte) bool { return hex.EncodeToString(signature) == r+low })
		if result.Verdict != detsample.Honest {
			t.Errorf("with s = %s: %s", s, result.Detail)
		}
	}
}
