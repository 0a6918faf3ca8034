// SPDX-License-Identifier: Apache-2.0

package detsample_test

import (
	"fmt"
	"log"
	"os"

	"detsample"
)

func ExampleValidate() {
	body, err := os.ReadFile(testData + "fixtures/artifact-1.1.0.json")
	if err != nil {
		log.Fatal(err)
	}
	result, err := detsample.Validate(body, nil)
	if err != nil {
		log.Fatal(err) // The body is at fault, so there is no verdict.
	}
	fmt.Println(result.Verdict)
	// Output: honest
}

func ExampleVerifyPosition() {
	position := detsample.Position{Token: "2", Logprobs: map[string]string{"1": "-0.5", "2": "-1.25", "3": "-2.5"}}
	result := detsample.VerifyPosition(position, detsample.PositionSeed("s", 0), detsample.Params{
		Rule:            detsample.Rule{Temperature: "1.0", TopK: 20},
		ContractVersion: detsample.Contract10,
		SeedDomain:      detsample.SeedDomain,
	})
	fmt.Printf("%s: %s\n", result.Verdict, result.Reason)
	// Output: fraud: the draw gives 1, but 2 was reported
}
