// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"detsample/internal/decimal"
	"detsample/internal/jsondoc"
)

// MaxBodyBytes is the size of the largest body that Validate accepts.
const MaxBodyBytes = jsondoc.MaxBytes

// LimitError says that a body is larger than any real answer needs.
type LimitError = jsondoc.LimitError

// Validate gives the Stage 1 verdict on a body of the validation endpoint:
// {"request": ..., "response": ...}, with "signature" and "public_key" if the
// answer is signed, and "profile" if the network pins one.
//
// A bad response is a verdict. An error means that there is none: the body is
// not JSON, is over a limit (a *LimitError), or has a bad request.
//
// verify may be nil. A signed body is then inconclusive, never honest or fraud.
func Validate(body []byte, verify SignatureVerifier) (Result, error) {
	c, err := parseCase(body)
	if err != nil {
		return Result{}, err
	}
	var whole Result
	answers, err := c.accept(verify, &whole)
	if err != nil {
		return c.conclude(whole, err)
	}
	results := make([]Result, len(answers))
	for i, answer := range answers {
		if results[i].Digest = whole.Digest; len(answers) > 1 {
			digest := digestOf(answer)
			results[i].Digest = hex.EncodeToString(digest[:])
		}
		found := check(c.request.ofChoice(i), answer, c.signed, &results[i])
		if results[i], err = c.conclude(results[i], found); err != nil {
			return Result{}, err
		}
	}
	if len(results) == 1 {
		return results[0], nil
	}
	return joinResults(whole.Digest, results), nil
}

func parseCase(body []byte) (validationCase, error) {
	value, err := jsondoc.Parse(body)
	if err != nil {
		return validationCase{}, err
	}
	return readCase(value)
}

// conclude sets the verdict from how the checks ended.
func (c *validationCase) conclude(result Result, err error) (Result, error) {
	var found *finding
	switch {
	case err == nil:
		result.Verdict = Honest
	case errors.As(err, &found):
		result.Reason, result.Detail = found.reason, found.detail
		result.Verdict, result.Fault = found.reason.outcome()
		if result.Fault == FaultUnknown && c.request.profile != "" && !found.reason.isBeyondAPin() {
			result.Fault = FaultExecutor
		}
	default:
		return Result{}, err
	}
	return result, nil
}

// accept reads every choice, fills in the digest, and holds it to the signature.
func (c *validationCase) accept(verify SignatureVerifier, result *Result) ([]*answer, error) {
	r := &c.request
	answers, err := readAnswers(c.response, r.route, r.n)
	// Under a pin, only the request can say that there was a stream.
	if lack, ok := err.(noWholeArtifact); ok && (r.isStreamed || lack.looksJoined && r.profile == "") {
		return nil, IncompleteStream.because("The response looks like a stream that a client has joined, which loses " +
			"the artifact. Save the chunks or the events, and validate those.")
	}
	if err != nil {
		return nil, err
	}
	digest := digestOf(answers...)
	result.Digest = hex.EncodeToString(digest[:])
	if c.signed && verify == nil {
		return nil, ValidatorError.because("The answer is signed, but no verifier was given.")
	}
	if c.signed && !verify.isSignedBy(digest[:], c.signature, c.publicKey) {
		return nil, BadSignature.because("The signature is not this key's, on this answer.")
	}
	return answers, nil
}

// check fills in one choice's replay, and returns the first finding.
func check(sent request, answer *answer, signed bool, result *Result) error {
	artifact := &answer.artifact
	executed, difference, err := asExecuted(sent, artifact)
	if err != nil {
		return err
	}
	request := &executed

	params := drawParams(request, artifact)
	replay := replayArtifact(request, artifact, params)
	result.Replay = &replay

	// A contradiction comes first, because it explains a failed replay.
	if name := firstDifference(request, artifact); name != "" {
		return ParameterMismatch.because("The artifact's `%s` is not the request's.", name)
	}
	if replay.Verdict == Fraud {
		return ReplayMismatch.because("At %s.", replay.Reason)
	}
	// Proxies edit usage, so only a signature or a pin makes a wrong count proof.
	miscount := answer.miscount()
	if miscount != "" && (signed || request.profile != "") {
		return UsageMismatch.because("%s", miscount)
	}
	if count := len(artifact.positions); float64(count) > request.maxTokens {
		return FinishMismatch.because("The answer has %d tokens, but `max_tokens` is %.0f.", count, request.maxTokens)
	}
	if !params.Greedy && !artifact.contract.coversSupport(params.Rule) {
		return UnboundedSupport.because("Contract %s needs `top_k` or `min_p`.", artifact.contract.version)
	}
	if replay.NInconclusive > 0 {
		return MalformedEvidence.because("At %s.", replay.Reason)
	}
	if params.Greedy {
		if err := checkUnreplayed(artifact); err != nil {
			return err
		}
	}
	answer.checkExtras(request)
	result.unchecked = strings.Join(answer.uncheckedPaths(), " ")
	if difference != nil {
		return difference
	}
	isAlias := request.alias != "" && request.alias == artifact.model
	if request.model != "" && request.model != artifact.model && !isAlias {
		return ModelDiffers.because("The artifact names another model.")
	}
	if answer.doubt != "" {
		return ResponseRewritten.because("%s", answer.doubt)
	}
	if miscount != "" {
		return BillDiffers.because("%s", miscount)
	}
	if params.Greedy {
		return GreedyNeedsDistance.because("A greedy answer has no draw to replay; only Stage 2 can decide it.")
	}
	return nil
}

// drawParams takes the request's values. Those it left to the server are the artifact's.
func drawParams(r *request, a *artifact) Params {
	values := a.declared()
	for name, value := range r.sampling {
		values[name] = value
	}
	params := Params{ContractVersion: a.contract.version, SeedDomain: SeedDomain}
	params.Greedy = values["temperature"] == 0
	params.Temperature = FloatToDecimal(values["temperature"])
	params.TopK = int(math.Min(values["top_k"], MaxEntries))
	if values["top_p"] != 1 {
		params.TopP = FloatToDecimal(values["top_p"])
	}
	if values["min_p"] != 0 {
		params.MinP = FloatToDecimal(values["min_p"])
	}
	return params
}

// replayArtifact is honest only if every position is.
func replayArtifact(r *request, a *artifact, params Params) ReplayResult {
	replay := replaySequence(len(a.positions), params, func(replayer *replayer, i int) ReplayResult {
		return replayer.verify(a.positions[i].token, a.positions[i].listing, PositionSeed(r.baseSeed, i))
	})
	if replay.Verdict == Honest && replay.NInconclusive > 0 {
		replay.Verdict = Inconclusive
	}
	return replay
}

// firstDifference names the first parameter of the request that the artifact contradicts.
func firstDifference(r *request, a *artifact) string {
	if a.inferenceID != r.inferenceID {
		return "inference_id"
	}
	if a.seed != strconv.FormatInt(r.seed, 10) {
		return "seed"
	}
	if a.choice != r.choice {
		return "seed_domain"
	}
	if names := contradicted(r, a); len(names) > 0 {
		return names[0]
	}
	return ""
}

// miscount says what is wrong with usage, if anything.
func (a *answer) miscount() string {
	count := int64(len(a.artifact.positions))
	switch {
	case a.usage.completion != count:
		return fmt.Sprintf("`usage` claims %d completion tokens, but the artifact has %d.", a.usage.completion, count)
	case a.usage.total != a.usage.prompt+count:
		return "`usage.total_tokens` is not the sum."
	}
	return ""
}

// checkUnreplayed holds positions that have no draw to the contract's syntax.
func checkUnreplayed(a *artifact) error {
	for i, position := range a.positions {
		err := checkIDs(position.token, position.listing, a.contract)
		if err != nil || !areLogprobs(position.listing) {
			return MalformedEvidence.because("Position %d is not well formed.", i)
		}
	}
	return nil
}

func areLogprobs(entries []entry) bool {
	finite := false
	for _, e := range entries {
		if _, ok := decimal.Parse(e.value); ok {
			finite = true
		} else if e.value != minusInfinity {
			return false
		}
	}
	return finite
}
